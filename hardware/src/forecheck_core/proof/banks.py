"""Claims that the banks behave as one memory with a port for each lane."""

from forecheck_core.logic.banks import BankWrite
from forecheck_core.proof.bench import Bench, fields
from forecheck_core.proof.claim import Claim, Implication
from forecheck_core.proof.formula import FALSE, TRUE, Formula, Word
from forecheck_core.proof.netlist import Wires
from forecheck_core.proof.resources import BANKS, address_in


def reads(bench: Bench) -> Claim:
    f, now = bench.formula, bench.now
    goals: list[Implication] = []
    for crossbar in ("code", "data"):
        for lane in range(len(bench.steps)):
            address, word, rights = (
                now[f"{crossbar}.clients__{lane}__{port}"] for port in ("address", "word", "rights")
            )
            is_served = f.both(now[f"{crossbar}.active"][lane], now[f"{crossbar}.served"][lane])
            goals.append((is_served, f.matches(word + rights, bench.world.memory(address))))
    return Claim("A lane that its bank serves gets the word at its own address", goals)


def writes(bench: Bench) -> Claim:
    f, now = bench.formula, bench.now
    anywhere = f.arbitrary(30)
    by_banks = [
        fields(BankWrite, now[f"stores__{bank}"]) | {"address": address_in(f, bank, now[f"loads__{bank}__row"])}
        for bank in range(BANKS)
    ]
    by_lanes = [bench.store(lane) for lane in range(len(bench.steps))]
    goals = [(TRUE, f.matches(_written(f, by_banks, anywhere), _written(f, by_lanes, anywhere)))]
    return Claim("At every address, the banks write what the lanes' stores would in order", goals)


def _written(f: Formula, stores: list[Wires], address: Word) -> Word:
    """For each byte there: whether it is written, and with what."""
    latest = [[FALSE] * 9 for _ in range(4)]
    for store in stores:
        for byte, is_written in enumerate(store["mask"]):
            hits = f.both(is_written, f.equal(store["address"], address))
            latest[byte] = f.choose(hits, [TRUE, *store["data"][8 * byte : 8 * byte + 8]], latest[byte])
    return [bit for byte in latest for bit in byte]
