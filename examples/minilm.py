"""Embeds sentences with all-MiniLM-L6-v2 as a .pte, beside stock ExecuTorch and eager PyTorch."""

import statistics
import time
import warnings
from typing import Any

import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

from xnnconfigs import ExtendedXnnpackPartitioner

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves the harbour at seven.",
    "At seven o'clock the boat departs from the port.",
    "Gradient descent follows the slope of the loss.",
]


class Embedder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(NAME)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states, weights = self.model(ids, attention_mask=mask)[0], mask.unsqueeze(-1).float()
        return (states * weights).sum(1) / weights.sum(1)


def main() -> None:
    warnings.simplefilter("ignore")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(NAME), Embedder().eval()
    batch = tokenizer(SENTENCES, padding="max_length", max_length=128, return_tensors="pt")
    calls = list(zip(batch.input_ids.split(1), batch.attention_mask.split(1), strict=True))
    length = {1: torch.export.Dim("length", min=2, max=512)}
    example = tuple(x.clone() for x in calls[0])
    program = torch.export.export(model, example, dynamic_shapes=(length, length))
    wanted = model(batch.input_ids, batch.attention_mask).detach()

    methods: dict[str, Any] = {}
    for name, partitioner in (
        ("ours", ExtendedXnnpackPartitioner()),
        ("stock", XnnpackPartitioner()),
    ):
        print(f"lowering with {name}...", flush=True)
        manager = to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch()
        loaded = Runtime.get().load_program(manager.buffer)
        delegates = len(manager.executorch_program.execution_plan[0].delegates)
        methods[name] = loaded.load_method("forward"), delegates, [], loaded

    for _ in range(50):
        for method, _, times, _ in methods.values():
            start = time.perf_counter()
            method.execute(calls[0])
            times.append(time.perf_counter() - start)
    for name, (method, delegates, times, _) in reversed(methods.items()):
        got = torch.cat([method.execute(call)[0] for call in calls])
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        error, latency = (got - wanted).abs().max(), statistics.median(times) * 1e3
        print(
            f"{name:6}{delegates:3} delegates  {latency:6.1f} ms  error against eager {error:.0e}"
        )
    for sentence, score in zip(SENTENCES, torch.cosine_similarity(got[:1], got), strict=True):
        print(f"{score:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
