"""What the consistency checks cost: python -m benchmarks.consistency

It uses a GPU if there is one, and needs 2 GB for the model.
"""

import timeit
from functools import partial

import torch
from torch.distributed import TCPStore

from lightning_distinit.consistency import weights
from lightning_distinit.consistency.exchange import Exchange
from lightning_distinit.consistency.findings import RULES
from tests.consistency.cases import Model, data, trainer
from tests.support.forked import bare_ranks, values

RANKS = 10_000


def milliseconds(function, repeat=5):
    return min(timeit.repeat(function, number=1, repeat=repeat)) * 1000


def transformer(device):
    """The parameters of 20 layers of width 2048, which are a billion."""
    layer = torch.nn.TransformerEncoderLayer(2048, 16, 8192, device="meta")
    return {
        f"layers.{number}.{name}": torch.ones_like(one, device=device, dtype=torch.bfloat16)
        for number in range(20)
        for name, one in layer.named_parameters()
    }


def compare(store, facts_of):
    """One process makes every rank's requests in turn, so this is the time for the whole job."""
    for rank in range(RANKS):
        reports = Exchange("job", rank, RANKS).post(store, "point", {"monitored": facts_of(rank)})
    return list(RULES["monitored"](reports.get("monitored", ())))


class Timed(Model):
    def on_train_batch_end(self, *_):
        checks = self.trainer.strategy._checks
        if self.global_step == 5:
            self.step = milliseconds(lambda: [one_step(checks) for _ in range(1000)])


def one_step(checks):
    checks.on_train_batch_start(0)
    checks.on_backward()


def microseconds_per_step():
    trainer().fit(model := Timed(), data(24))
    return model.step


def main():
    from benchmarks.consistency import microseconds_per_step  # By this name, not as a part of __main__.

    print(f"An ordinary step: {values(microseconds_per_step, bare_ranks(2))[0]:.1f} us")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensors = transformer(device)
    size = f"{sum(one.numel() for one in tensors.values()):,} parameters in {len(tensors)} tensors"
    print(
        f"Fingerprints of {size} on {device}: {milliseconds(partial(weights.fingerprints, tensors)):.0f} ms"
    )
    store = TCPStore("127.0.0.1", 0, is_master=True)
    for label, facts_of in (("agree", lambda _: {"a:b": 1.0}), ("all differ", lambda rank: {"a:b": rank})):
        seconds = milliseconds(partial(compare, store, facts_of), 3) / 1000
        print(f"One comparison of {RANKS:,} ranks that {label}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
