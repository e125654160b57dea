//! The size and accuracy of a quantized model.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use lowbit_llm::WeightSummary;

use crate::evaluation::ReferenceMetrics;

/// The result of a quantization job.
#[derive(Clone, Debug)]
pub struct Report {
    /// The path that loads the model: the output directory, or the GGUF file in it.
    pub path: PathBuf,
    /// The formats and sizes of the tensors.
    pub summary: WeightSummary,
    /// The size of the weights file.
    pub file_bytes: u64,
    /// The number of calibration tokens.
    pub calibration_token_count: usize,
    /// The number of held-out tokens on which the model was evaluated.
    pub held_out_token_count: usize,
    /// The divergence of the quantized model, with the fast kernels, from the source on the held-out tokens.
    pub reference_metrics: ReferenceMetrics,
    /// The tensors that were left unquantized.
    pub unconverted: Vec<TensorNote>,
    /// The matrices that fell back to round-to-nearest (RTN) in a calibrated job.
    pub uncalibrated: Vec<TensorNote>,
}

/// A tensor that was not quantized as the recipe specifies, and the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorNote {
    /// The module name of a matrix, or the full name of a vector.
    pub tensor: String,
    /// The reason, as it is displayed to the user.
    pub reason: &'static str,
}

impl fmt::Display for Report {
    /// Writes the metrics and then the notes. Notes that differ only in a layer or expert index share one line.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes_by_format = BTreeMap::new();
        for ((_, format), totals) in &self.summary.0 {
            *bytes_by_format.entry(format).or_insert(0) += totals.byte_count;
        }
        let format_sizes = Vec::from_iter(
            bytes_by_format.iter().map(|(format, &byte_count)| format!("{format} {:.1}", byte_count as f64 / 1e6)),
        );
        let ReferenceMetrics { kl_divergence, top1_agreement } = self.reference_metrics;
        writeln!(f, "bits_per_weight  {:.3} in the decoder", self.summary.bits_per_weight())?;
        writeln!(f, "file size        {:.1} MB ({})", self.file_bytes as f64 / 1e6, format_sizes.join(", "))?;
        writeln!(f, "calibration      {} tokens", self.calibration_token_count)?;
        writeln!(f, "kl               {kl_divergence:.4} on {} held-out tokens", self.held_out_token_count)?;
        writeln!(f, "top1             {top1_agreement:.3}")?;

        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for TensorNote { tensor, reason } in &self.unconverted {
            groups.entry((reason, replace_indices_with_wildcards(tensor))).or_default().push(tensor);
        }
        for ((reason, pattern), tensors) in groups {
            match tensors[..] {
                [tensor] => writeln!(f, "unconverted      {tensor}: {reason}")?,
                _ => writeln!(f, "unconverted      {pattern} ({} tensors): {reason}", tensors.len())?,
            }
        }

        for TensorNote { tensor, reason } in &self.uncalibrated {
            writeln!(f, "uncalibrated     {tensor}: {reason}")?;
        }
        Ok(())
    }
}

/// Replaces each numeric segment of `tensor_name` with `*`.
fn replace_indices_with_wildcards(tensor_name: &str) -> String {
    let segments = tensor_name.split('.').map(|segment| if segment.parse::<usize>().is_ok() { "*" } else { segment });
    Vec::from_iter(segments).join(".")
}
