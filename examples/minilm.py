"""Compares sentences with all-MiniLM-L6-v2 in 8 bits. Arguments: the sentences."""

import sys

import torch

from xnnconfigs import hub

SENTENCES = sys.argv[1:] or [
    "The ferry leaves the harbour at seven.",
    "At seven o'clock the boat departs from the port.",
    "Gradient descent follows the slope of the loss.",
]

hub.export("sentence-transformers/all-MiniLM-L6-v2", "minilm.pte", quantize="int8", progress=print)
embeddings = hub.load("minilm.pte")(SENTENCES)
for similarity, sentence in zip(
    torch.cosine_similarity(embeddings[:1], embeddings), SENTENCES, strict=True
):
    print(f"{similarity:5.2f}  {sentence}")
