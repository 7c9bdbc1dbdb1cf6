"""The processor to compile for."""

from dataclasses import dataclass

from llvmlite import binding


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    cpu: str
    features: str  # LLVM's spelling: "+avx2,-avx512f"

    @classmethod
    def host(cls) -> "CpuTarget":
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies them.
            features = ""
        return cls(binding.get_process_triple(), binding.get_host_cpu_name(), features)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_half(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def register_lanes(self) -> int:
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni" if self.has("avx512bw") else "avxvnni")

    @property
    def has_arm_dot(self) -> bool:
        return self.is_arm and (self.has("dotprod") or self.cpu.startswith("apple-m"))

    @property
    def has_byte_dot(self) -> bool:
        return self.has_vnni or self.has_arm_dot

    @property
    def float_tile(self) -> int:
        """How many 16-lane accumulators fit in registers beside their operands."""
        if self.has("avx512bw"):
            return 12
        return 6 if self.has("avx") or self.is_arm else 2

    @property
    def float_sums(self) -> int:
        """As `float_tile`, for a loop that needs few registers besides."""
        return 24 if self.has("avx512bw") else self.float_tile

    @property
    def panels_abreast(self) -> int:
        """With registers to spare, one load of activations serves two panels."""
        return 2 if self.has("avx512bw") else 1

    @property
    def int_tile(self) -> int:
        """As `float_tile`. The portable dot product needs accumulators twice as wide."""
        if self.has("avx2"):
            return self.float_tile
        return 3 if self.is_arm else 1

    @property
    def byte_tile(self) -> int:
        """Rows that a dot product of bytes takes at once. Each has both sums and totals."""
        return {16: 12, 8: 4, 4: 3}[self.register_lanes]
