"""Questions, house rules and passages.

Variety matters: a pool whose members share long phrases would flatter speculation and caching.
"""

from __future__ import annotations

from collections.abc import Iterable
from random import Random

# Measured on this prose with the benchmark model's tokenizer.
CHARACTERS_PER_TOKEN = 5.05

QUESTIONS = """\
Explain how tides work and why there are two of them each day.
What happens inside a loaf of bread while it rises and bakes?
Describe how a bee colony gets through a cold winter.
Why did the printing press change Europe so quickly?
How does a refrigerator move heat out of a closed box?
Tell me how vaccines teach the body to fight a disease.
What should a beginner know before training for a long run?
How do glaciers carve valleys, and what do they leave behind?
Explain what compound interest does to savings over decades.
Why do some birds migrate while others stay all year?
Describe the journey of a raindrop from cloud to kitchen tap.
How did sailors find their position before satellites existed?
What makes a violin sound different from a flute?
Explain why deserts are hot by day but cold at night.
How can a small town attract visitors without spoiling itself?
Describe how paper is made, starting from a standing tree.
What goes on in the brain while a person sleeps?
Why is the soil around volcanoes so good for farming?
How does a search engine decide which pages to show first?
Explain how a suspension bridge carries its load.
What was daily life like in a medieval monastery?
How do coral reefs form, and what threatens them today?
Describe a good way to learn a foreign language as an adult.
Why do prices rise when a central bank prints more money?
How does an aircraft wing keep a heavy plane in the air?
Explain what a star goes through from its birth to its death.
What should I think about before adopting an older dog?
How did the Silk Road shape the cities along its route?
Describe how coffee gets from a hillside farm into a cup.
Why do leaves change colour and fall in autumn?
How does a battery store energy and why does it wear out?
Explain how archaeologists work out the age of what they find.
What makes a short story hold its reader to the end?
How do wind turbines turn a breeze into electricity?
Describe how a jury trial proceeds from start to finish.
Why are wetlands so valuable to the people living near them?
How does a camera lens bring a scene into focus?
Explain why earthquakes strike some regions and spare others.
What are the main ideas behind a sound chess opening?
How do octopuses hide from the animals that hunt them?
Describe how cheese is made and why it changes with age.
Why did railways matter so much to the industrial age?
How can a team run meetings that people find useful?
Explain how encryption keeps a message private on the internet.
What does a healthy compost heap need through the year?
How do forecasters predict the path of a storm?
Describe how the heart and lungs cooperate during exercise.
Why did ancient Egypt depend so heavily on the Nile?
""".splitlines()

PEOPLE = (
    "I teach a class of eleven-year-olds",
    "My grandfather and I write a family newsletter",
    "I have just retired from the post office",
    "Our reading group meets above the bakery",
    "I work night shifts at a hospital laundry",
    "My daughter is revising for her exams",
    "I volunteer as a guide at the town museum",
    "We host a radio show for long-distance drivers",
    "I moved here from abroad last spring",
    "My neighbour runs the weekly pub quiz",
    "I am a carpenter with a long commute",
    "Our scout troop is camping next month",
)
REASONS = (
    "this came up over dinner yesterday",
    "nobody could give me a proper answer",
    "a documentary left me rather confused",
    "I promised to look something up",
    "an old magazine made me curious",
    "we ended up arguing about one thing",
    "there is a talk to give on Friday",
    "my notes on this have gone missing",
)
WISHES = (
    "Please go into some detail.",
    "A full paragraph would be ideal.",
    "Take your time and be thorough.",
    "Assume that I know very little.",
    "Include an example if you can.",
    "Give me the long version, please.",
)
FOLLOW_UPS = (
    "That helps. Could you go deeper into the most important part of it?",
    "What do people most often get wrong about this, and why?",
    "Now give me an everyday example that a child would follow.",
    "How has our understanding of this changed over the last century?",
    "Which questions about it are still open, as far as you know?",
    "Suppose I wanted to see this for myself. Where would I begin?",
    "Compare it with something similar and spell out the differences.",
    "What practical lessons should an ordinary person draw from all that?",
    "Imagine it were otherwise. What would the consequences be?",
    "Which special terms should I learn, and what does each one mean?",
)

RULES = """\
You answer questions at the reference desk of a public library in a harbour town.
Readers range from schoolchildren to retired engineers, so never assume special training.
Write in flowing paragraphs and explain the reasons behind each fact that you give.
When a technical word cannot be avoided, say what it means the first time it appears.
If scholars disagree about something, describe both positions fairly before moving on.
Use metric units, and round large figures unless the exact number matters.
Never invent a book, an author or a quotation, even when a reader presses for one.
Medical and legal matters call for general background only, followed by advice to see a specialist.
The building opens at nine on weekdays, at ten on Saturdays, and stays shut on public holidays.
Members may borrow twelve items for three weeks and renew them twice by telephone.
Maps, ship registers and parish records are kept upstairs and may not leave the reading room.
Children under eight must come with an adult, who is welcome to join the morning story hour.
Printing costs ten pence a sheet, while scanning to a memory stick is free of charge.
Anything that we do not hold can be ordered from the county store within about five days.
Keep a warm and patient tone, because many visitors feel shy about asking at all.
Do not comment on spelling or grammar unless somebody asks for that kind of help.
Prefer a concrete illustration from ordinary life to an abstract definition.
Dates should carry their century when there is any chance of confusion.
Personal details that a reader mentions are private and must not be repeated back needlessly.
Political opinions have no place at the desk, though the history of a dispute does.
A lift beside the main stairs serves every floor, and large-print titles stand near the entrance.
Local societies can book the garden room on any evening except the first Monday of the month.
Lost property goes to the caretaker, who keeps it for six weeks before giving it to charity.
Start with the heart of the matter, then add background for those who want to read on.
Where a common belief is mistaken, correct it gently and show how the mistake arose.
Complaints are welcome and should be passed, in the reader's own words, to the branch manager.
Donated books are sorted on Thursdays; those we cannot shelve are sold to fund the summer fair.
Avoid jokes at anyone's expense, and steer clear of slang that may date quickly.
Pupils doing homework deserve an explanation that lets them finish the work on their own.
Admit plainly when something lies outside your knowledge instead of guessing at it.
Newspapers from before the war survive only on film, which staff will thread on request.
Hot drinks are allowed in the foyer but nowhere near the computers or the archive.
Housebound residents can ask for the delivery van, which calls once a fortnight.
""".splitlines()

_WHO = (
    "The harbour master", "A visiting botanist", "Our oldest tenant", "The night porter",
    "A young surveyor", "The choir's treasurer", "One of the ferry pilots", "The village doctor",
    "A retired judge", "The new schoolteacher", "An apprentice baker", "The museum's curator",
)  # fmt: skip
_DID = (
    "repaired the weather station", "counted the nesting gulls", "translated a bundle of letters",
    "photographed the flooded meadow", "sold a crate of antique tools", "planted forty pear trees",
    "inspected the railway tunnel", "organised a chess tournament", "rescued a stranded seal",
    "repainted the lighthouse door", "audited the market accounts", "recorded some folk songs",
)  # fmt: skip
_WHEN = (
    "shortly before dawn on Tuesday", "during the long dry summer", "after the storm had passed",
    "while the council was in session", "on the last day of the harvest", "late in November",
    "in the week of the regatta", "as the fog lifted from the bay", "over the winter holidays",
)  # fmt: skip
_THEN = (
    "although hardly anyone noticed at the time", "and the local paper ran a story about it",
    "which cost far more than had been planned", "because nobody else was willing to do it",
    "with help from two curious students", "but the report was mislaid for several years",
    "and was thanked with a basket of plums", "despite a badly sprained wrist",
    "so the committee voted to do it again", "then went home and slept until noon",
)  # fmt: skip


def fill(parts: Iterable[str], tokens: int, *, separator: str = " ") -> str:
    """Join leading `parts` into a text of about `tokens` tokens."""
    wanted, taken = tokens * CHARACTERS_PER_TOKEN, []
    for part in parts:
        if len(separator.join(taken)) + len(part) / 2 > wanted:
            return separator.join(taken)
        taken.append(part)
    raise ValueError(f"There is too little text for {tokens} tokens.")


def house_rules(random: Random, tokens: int) -> str:
    """A system prompt."""
    return fill([RULES[0], *random.sample(RULES[1:], len(RULES) - 1)], tokens)


def questions(random: Random, count: int) -> list[str]:
    """Short prompts on different subjects, each of which calls for a long answer."""
    return random.sample(QUESTIONS, count)


def enquiries(random: Random, count: int) -> list[str]:
    """Questions with some circumstance around them: about 40 tokens each."""
    return [
        f"{random.choice(PEOPLE)}, and {random.choice(REASONS)}. {question} {random.choice(WISHES)}"
        for question in questions(random, count)
    ]


def sentence(random: Random) -> str:
    """One line of a town chronicle: about 30 tokens."""
    who, did, when, then = (random.choice(part) for part in (_WHO, _DID, _WHEN, _THEN))
    return f"In {random.randrange(1880, 2020)}: {who} {did} {when}, {then}."


def chronicle(random: Random, tokens: int) -> str:
    """A long passage."""
    return " ".join(sentence(random) for _ in range(round(tokens / 30)))
