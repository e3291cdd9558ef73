"""Multiple-choice questions with known answers."""

from __future__ import annotations

from random import Random

# The first choice is the right one.
_QUESTIONS = """\
What do bees collect from flowers?|nectar and pollen|small stones|drops of rain|dead leaves
What causes the tides?|the pull of the Moon|passing ships|undersea fires|the north wind
What does a thermometer measure?|temperature|air pressure|the speed of sound|distance
Where do penguins mostly live?|in Antarctica|in the Sahara|in the Alps|in rain forests
What is glass mainly made from?|melted sand|pressed wood|frozen oil|ground bone
What does the heart do?|it pumps blood|it digests food|it stores memories|it filters air
Why does bread rise?|yeast gives off gas|flour absorbs light|salt expands|water freezes
What is the capital of Japan?|Tokyo|Buenos Aires|Cape Town|New Delhi
What do plants need to make sugar?|sunlight and water|salt and iron|darkness|loud noise
Which planet is the largest?|Jupiter|Mercury|the Earth|Mars
What does a compass point to?|magnetic north|the nearest town|the setting sun|deep water
What is a baby frog called?|a tadpole|a calf|a duckling|a caterpillar
What makes iron rust?|oxygen and moisture|bright moonlight|cold sand|strong magnets
Who wrote Hamlet?|William Shakespeare|Isaac Newton|Jane Austen|Julius Caesar
What is cheese made from?|curdled milk|boiled rice|crushed olives|tree sap
What does a glacier consist of?|packed snow and ice|cooled lava|river mud|white chalk
How do fish breathe?|through their gills|through their fins|with hollow scales|they never do
What is thunder?|the sound of lightning|clouds colliding|a distant earthquake|falling hail
Which instrument has black and white keys?|the piano|the trumpet|the violin|the bass drum
What does a carpenter work with?|wood and nails|flour and eggs|wool and dye|ink and paper
Where does the Nile end?|in the Mediterranean|in the Pacific|in Lake Geneva|at the North Pole
What do pandas mostly eat?|bamboo shoots|raw fish|desert insects|wild honey
What is steam?|water as a gas|burning air|very fine dust|a kind of smoke
Why do we have day and night?|the Earth rotates|the Sun goes out|clouds gather|the Moon grows
What is an anchor for?|holding a ship in place|catching fish|measuring wind|lighting the deck
What does a seismograph record?|earthquakes|rainfall|bird song|the price of grain
""".splitlines()


def quiz(random: Random, count: int) -> list[tuple[str, list[str], int]]:
    """Questions, each with its four choices and the index of the right one."""
    items = []
    for line in random.sample(_QUESTIONS, count):
        question, *choices = line.split("|")
        shuffled = random.sample(choices, len(choices))
        items.append((question, shuffled, shuffled.index(choices[0])))
    return items
