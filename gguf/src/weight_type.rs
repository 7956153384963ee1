//! The block types that a tensor can have.

macro_rules! weight_types {
    ($($variant:ident = $id:literal, $len:literal, $bytes:literal;)*) => {
        /// How a tensor's values are stored. The names are ggml's.
        #[allow(non_camel_case_types, missing_docs, clippy::upper_case_acronyms)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum WeightType {
            $($variant,)*
        }

        impl WeightType {
            /// Every type of weights, in the order of its id. `I32`, which holds tables of ids, is not among them.
            pub const ALL: &[Self] = [$(Self::$variant,)*].split_last().expect("I32 is the last").1;

            /// The number that stands for this type in a file.
            pub const fn id(self) -> u32 {
                match self { $(Self::$variant => $id,)* }
            }

            /// The name in ggml's spelling, such as `Q4_K`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($variant),)* }
            }

            /// Values in one block. A row's length is a multiple of it.
            pub const fn block_len(self) -> usize {
                match self { $(Self::$variant => $len,)* }
            }

            /// Bytes in one block.
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$variant => $bytes,)* }
            }
        }
    };
}

weight_types! {
    F32 = 0, 1, 4;
    F16 = 1, 1, 2;
    Q4_0 = 2, 32, 18;
    Q4_1 = 3, 32, 20;
    Q5_0 = 6, 32, 22;
    Q5_1 = 7, 32, 24;
    Q8_0 = 8, 32, 34;
    Q2_K = 10, 256, 84;
    Q3_K = 11, 256, 110;
    Q4_K = 12, 256, 144;
    Q5_K = 13, 256, 176;
    Q6_K = 14, 256, 210;
    IQ2_XXS = 16, 256, 66;
    IQ2_XS = 17, 256, 74;
    IQ3_XXS = 18, 256, 98;
    IQ1_S = 19, 256, 50;
    IQ4_NL = 20, 32, 18;
    IQ3_S = 21, 256, 110;
    IQ2_S = 22, 256, 82;
    IQ4_XS = 23, 256, 136;
    IQ1_M = 29, 256, 56;
    BF16 = 30, 1, 2;
    TQ1_0 = 34, 256, 54;
    TQ2_0 = 35, 256, 66;
    MXFP4 = 39, 32, 17;
    NVFP4 = 40, 64, 36;
    Q1_0 = 41, 128, 18;
    Q2_0 = 42, 64, 18;
    I32 = 26, 1, 4;
}

impl WeightType {
    /// Whether values are stored as floats, and not as integer codes with scales.
    pub const fn is_float(self) -> bool {
        self.block_len() == 1
    }

    /// Bytes in a row of `len` values.
    pub const fn row_bytes(self, len: usize) -> usize {
        len / self.block_len() * self.block_bytes()
    }

    /// The type with this id, or words for one that is not supported.
    pub(crate) fn from_id(id: u32) -> Result<Self, String> {
        if let Some(ty) = Self::ALL.iter().chain([&Self::I32]).find(|ty| ty.id() == id) {
            return Ok(*ty);
        }
        let name = match id {
            9 => "Q8_1",
            15 => "Q8_K",
            24..=28 => ["I8", "I16", "I32", "I64", "F64"][id as usize - 24],
            43 => "F8_E4M3",
            4 | 5 | 31..=33 | 36..=38 => return Err(format!("the retired type {id}; use a newer file of the model")),
            _ => return Err(format!("the unknown type {id}; the file may be made for a fork such as ik_llama.cpp")),
        };
        Err(format!("the type {name} (id {id}), which is not supported; use another quantization of the model"))
    }
}

/// A name that is not a [`WeightType`].
#[derive(Debug, thiserror::Error)]
#[error(
    "unknown weight type `{0}`; the types are {known}",
    known = WeightType::ALL.iter().map(|ty| ty.name().to_lowercase()).collect::<Vec<_>>().join(", ")
)]
pub struct UnknownWeightType(String);

/// Reads a name in either case.
impl std::str::FromStr for WeightType {
    type Err = UnknownWeightType;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.iter().find(|ty| ty.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| UnknownWeightType(name.into()))
    }
}

impl std::fmt::Display for WeightType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}
