"""Answer from documents: embeddings find candidates, and a reranker picks the best of them."""

import os

import llamaloom as ll

MODEL = os.environ.get("LLAMALOOM_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")
QUESTION = "How long may I keep a borrowed laptop?"
DOCUMENTS = [
    "Books are lent for three weeks and can be renewed twice.",
    "Laptops are lent for four hours and must stay in the building.",
    "A lost or damaged laptop is charged at its full price.",
    "The reading room opens at nine and closes at six.",
    "Printing costs ten cents a page.",
]

with ll.Embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
    vectors = embedder.embed(DOCUMENTS, role="document")
    # The vectors have unit length, so this product is the cosine.
    similarity = vectors @ embedder.embed(QUESTION, role="query")
candidates = [DOCUMENTS[index] for index in similarity.argsort()[::-1][:3]]

with ll.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
    source = candidates[reranker.rerank(QUESTION, candidates)[0].index]
print("Source:", source)

with ll.LLM(MODEL) as llm:
    prompt = f"Rule: {source}\n\nAnswer from the rule, in one sentence: {QUESTION}"
    print("Answer:", llm.chat(prompt, max_tokens=48).text)
