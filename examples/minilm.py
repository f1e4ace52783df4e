"""Compares sentences with all-MiniLM-L6-v2 in 8 bits. Arguments: the sentences."""

import sys

import torch
import transformers
from executorch.runtime import Runtime

from xnnconfigs import hub

NAME, PATH = "sentence-transformers/all-MiniLM-L6-v2", "minilm.pte"
SENTENCES = sys.argv[1:] or [
    "The ferry leaves the harbour at seven.",
    "At seven o'clock the boat departs from the port.",
    "Gradient descent follows the slope of the loss.",
]

hub.export(NAME, PATH, quantize="int8", progress=print)
program, tokenizer = (
    Runtime.get().load_program(PATH),
    transformers.AutoTokenizer.from_pretrained(NAME),
)
method, embeddings = program.load_method("sentence_embedding"), []
for sentence in SENTENCES:
    inputs = tokenizer(sentence, return_tensors="pt")
    embeddings.append(method.execute([inputs.input_ids, inputs.attention_mask])[0].clone())
    print(f"{torch.cosine_similarity(embeddings[0], embeddings[-1]).item():5.2f}  {sentence}")
