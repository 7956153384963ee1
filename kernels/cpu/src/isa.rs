//! The choice of an instruction set.

use strata_ops::{Error, Result};

const VARIABLE: &str = "STRATA_CPU_ISA";

/// An instruction set that the kernels are built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Isa {
    /// Plain Rust, for any processor.
    Portable,
    /// AVX2, FMA and F16C.
    Avx2,
    /// Those and AVX-VNNI, as Intel's desktop cores have from the 12th generation on.
    AvxVnni,
    /// AVX-512 F, BW, DQ, VL and VNNI.
    Avx512,
    /// NEON, which every 64-bit Arm core has.
    Neon,
    /// That and the dot-product extension, `dotprod`.
    NeonDot,
}

impl Isa {
    const ALL: [Self; 6] = [Self::Portable, Self::Avx2, Self::AvxVnni, Self::Avx512, Self::Neon, Self::NeonDot];

    /// The set that `STRATA_CPU_ISA` names, or else the best that this processor has.
    pub fn detect() -> Result<Self> {
        let name = std::env::var_os(VARIABLE).unwrap_or_default();
        Self::choose(name.to_string_lossy().trim(), &Self::available())
    }

    /// The sets that this processor has, from the slowest to the fastest.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.is_available()).collect()
    }

    fn choose(name: &str, available: &[Self]) -> Result<Self> {
        if name.is_empty() {
            return Ok(available.last().copied().unwrap_or(Self::Portable));
        }
        let refuse = |why: &str, choices: &[Self]| {
            let choices: Vec<_> = choices.iter().map(Self::to_string).collect();
            Err(Error::Refused(format!("{VARIABLE} is `{name}`, {why}; unset it or use one of {}", choices.join(", "))))
        };
        match Self::ALL.into_iter().find(|isa| isa.to_string().eq_ignore_ascii_case(name)) {
            Some(isa) if available.contains(&isa) => Ok(isa),
            Some(_) => refuse("which this processor lacks", available),
            None => refuse("which is not an instruction set", &Self::ALL),
        }
    }

    fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            match self {
                Self::Portable => true,
                Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
                Self::AvxVnni => has!("avxvnni") && Self::Avx2.is_available(),
                Self::Avx512 => {
                    let base = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
                    base && has!("avx512vnni") && Self::Avx2.is_available()
                }
                Self::Neon | Self::NeonDot => false,
            }
        }
        #[cfg(target_arch = "aarch64")]
        {
            match self {
                Self::Portable | Self::Neon => true,
                Self::NeonDot => std::arch::is_aarch64_feature_detected!("dotprod"),
                Self::Avx2 | Self::AvxVnni | Self::Avx512 => false,
            }
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            self == Self::Portable
        }
    }

    /// Proof that the processor has this set.
    pub(crate) fn verify(self) -> Result<Verified> {
        let lacking = || Error::Refused(format!("this processor lacks the instruction set {self}"));
        self.is_available().then_some(Verified(self)).ok_or_else(lacking)
    }
}

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Verified(Isa);

impl Verified {
    pub(crate) fn get(self) -> Isa {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_honoured_or_refused() {
        let choose = |name| Isa::choose(name, &[Isa::Portable, Isa::Avx2]).map_err(|error| error.to_string());
        assert_eq!(choose(""), Ok(Isa::Avx2));
        assert_eq!(choose("Portable"), Ok(Isa::Portable));
        assert!(choose("avx512").unwrap_err().contains("`avx512`, which this processor lacks"));
        assert!(choose("sve").unwrap_err().contains("portable, avx2, avxvnni, avx512, neon, neondot"));
    }
}
