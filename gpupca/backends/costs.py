"""Estimated seconds for each kind of work on each kind of device, by which a fit is planned."""

from dataclasses import dataclass

from gpupca.backends.arithmetic import MatmulPrecision


@dataclass(frozen=True)
class Costs:
    half: float  # one multiply-add of a large product on 16-bit tensor cores
    single: float  # the same in float32
    double: float  # the same in float64
    byte: float  # reading or writing one byte of the device's memory
    sent_byte: float  # sending one byte from the host
    launch: float  # starting one array operation
    wait: float  # reading a small result back
    eigh_terms: tuple[float, float, float]  # a dense eigensolve: factors of n, n**2 and n**3

    def multiply_add(self, matmul: MatmulPrecision) -> float:
        if matmul in (MatmulPrecision.FLOAT32, MatmulPrecision.FLOAT64):
            return self.single if matmul is MatmulPrecision.FLOAT32 else self.double
        return self.half * (3 if matmul is MatmulPrecision.SPLIT else 1)

    def eigh(self, size: int) -> float:
        linear, square, cube = self.eigh_terms
        return size * (linear + size * (square + size * cube))

    def overhead(self, launches: int, waits: int) -> float:
        return launches * self.launch + waits * self.wait


# Measured with OpenBLAS on the two cores of docs/performance.md. Only ratios matter.
CPU = Costs(
    half=6e-12, single=6e-12, double=1.2e-11, byte=6e-11, sent_byte=0.0,
    launch=3e-6, wait=0.0, eigh_terms=(0.0, 3.5e-8, 3e-11),
)  # fmt: skip


def _card(half: float, single: float, double: float, bandwidth: float) -> Costs:
    """Return the costs of a GPU that sustains these TFLOP/s and TB/s.

    The eigensolve follows the times that FlashLib 0.4 reports for cuSOLVER on an H200: 10 ms at
    n = 1,024 and 737 ms at 10,000. Where float64 is slow, its 4 n**3 operations take longer.
    """
    return Costs(
        half=2e-12 / half, single=2e-12 / single, double=2e-12 / double, byte=1e-12 / bandwidth,
        sent_byte=1e-10, launch=1e-5, wait=3e-5, eigh_terms=(1e-5, 0.0, max(7e-13, 4e-12 / double)),
    )  # fmt: skip


# Not measured: 55% to 90% of the peaks in the GPUs' data sheets.
DATA_CENTRE_GPUS = {
    (6, 0): _card(half=9, single=9, double=4.5, bandwidth=0.6),  # P100
    (7, 0): _card(half=80, single=14, double=7, bandwidth=0.8),  # V100
    (8, 0): _card(half=220, single=17, double=17, bandwidth=1.6),  # A100
    (9, 0): _card(half=550, single=50, double=50, bandwidth=3.0),  # H100 and H200
    (10, 0): _card(half=1200, single=60, double=32, bandwidth=6.5),  # B200
}
# Other GPUs run float64 at 1/64 of the speed of float32. These rates are a GeForce RTX 4080's.
OTHER_GPUS = _card(half=80, single=35, double=0.65, bandwidth=0.6)
