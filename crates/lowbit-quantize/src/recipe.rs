//! The user's quantization settings.

use std::path::PathBuf;

use lowbit_formats::{Error, Result};
use lowbit_llm::Quant;

use crate::dialect::Dialect;

/// Quantization settings. The default is NVFP4, calibrated on text that the model generates.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// The format of the decoder's matrices.
    pub quant: Quant,
    /// For [`Quant::Hybrid`], the size limit within which each matrix is assigned 3 to 8 bits per weight.
    pub budget: Option<Budget>,
    /// The source of the calibration text. [`Quant::Int8`] is never calibrated, and rejects a file.
    pub calibration: Calibration,
    /// The amount of calibration text.
    pub effort: Effort,
    /// Exports NVFP4 in another engine's checkpoint layout.
    pub dialect: Option<Dialect>,
    /// Omits the activation scales of `dialect`. They are also omitted without calibration.
    pub weights_only: bool,
}

/// The maximum size of a mixed-precision model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
    /// Mean bits per weight of the decoder's matrices. The embeddings and LM head are not counted, and get the
    /// precision that gives the same KL reduction per byte.
    Bits(f64),
    /// Total bytes in the output directory.
    Bytes(u64),
}

/// The source of the calibration text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Calibration {
    /// The model generates its own text.
    #[default]
    Own,
    /// A file of plain text, or of JSON records that hold text or chat messages.
    File(PathBuf),
    /// No calibration: weights are quantized with round-to-nearest (RTN).
    None,
}

impl Calibration {
    /// Parses `self` or `none`, in any letter case. Any other `argument` is a file path.
    pub fn from_argument(argument: PathBuf) -> Self {
        match argument.as_os_str() {
            keyword if keyword.eq_ignore_ascii_case("self") => Self::Own,
            keyword if keyword.eq_ignore_ascii_case("none") => Self::None,
            _ => Self::File(argument),
        }
    }
}

/// The amount of calibration text, which determines the run time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Effort {
    /// 32 chunks.
    #[default]
    Normal,
    /// 96 chunks, in about three times the run time. If a file is too short, the model generates the remaining chunks.
    High,
}

impl Default for Recipe {
    fn default() -> Self {
        Self::new(Quant::Nvfp4, Calibration::Own)
    }
}

impl Recipe {
    /// Creates a recipe with no budget, normal effort and lowbit's own checkpoint layout.
    pub fn new(quant: Quant, calibration: Calibration) -> Self {
        Self { quant, budget: None, calibration, effort: Effort::Normal, dialect: None, weights_only: false }
    }

    /// Creates a recipe in which `quant` defaults to the hybrid format if there is a `budget`, and otherwise to NVFP4.
    pub fn with_budget(quant: Option<Quant>, budget: Option<Budget>, calibration: Calibration) -> Self {
        let default_quant = if budget.is_some() { Quant::Hybrid } else { Quant::Nvfp4 };
        Self { budget, ..Self::new(quant.unwrap_or(default_quant), calibration) }
    }

    /// Whether weights are quantized with GPTQ on calibration text, as opposed to RTN.
    pub fn is_calibrated(&self) -> bool {
        self.calibration != Calibration::None && self.quant != Quant::Int8
    }

    /// Whether formats are assigned by measured sensitivity.
    pub(crate) fn needs_sensitivity(&self) -> bool {
        self.quant == Quant::Hybrid && self.is_calibrated()
    }

    /// Returns an error if any settings are invalid or conflict with each other.
    pub fn validate_settings(&self) -> Result<()> {
        let message = match self {
            Self { budget: Some(_), quant, .. } if *quant != Quant::Hybrid => {
                format!("a budget requires the hybrid format, but the format is {quant}")
            }
            Self { budget: Some(Budget::Bits(bits)), .. } if !bits.is_finite() => {
                format!("the budget in bits per weight must be finite, but is {bits}")
            }
            Self { budget: Some(_), calibration: Calibration::None, .. } => {
                "a budget requires calibration, to estimate each matrix's sensitivity".into()
            }
            Self { dialect: Some(dialect), quant, .. } if *quant != Quant::Nvfp4 => {
                format!("the {dialect} dialect requires nvfp4, but the format is {quant}")
            }
            Self { quant: Quant::Int8, calibration: Calibration::File(_), .. } => {
                "int8 uses round-to-nearest quantization, and does not accept a calibration file".into()
            }
            Self { effort: Effort::High, .. } if !self.is_calibrated() => "high effort requires calibration".into(),
            _ => return Ok(()),
        };
        Err(Error::Input(message))
    }
}
