//! Writes the model card of a quantized model, and copies the source's license files.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use lowbit_formats::files::{LICENSE_FILES, MODEL_CARD_FILE};
use lowbit_formats::{InFile, Result};

use crate::metadata_files::write_synced_file;
use crate::recipe::{Calibration, Recipe};
use crate::report::Report;

const FRONT_MATTER_DELIMITER: &str = "---";

/// Writes the model card and license files to `output_directory`. `repo_id` names the source on the Hugging Face Hub.
pub fn write_model_card(
    source_directory: &Path,
    repo_id: Option<&str>,
    recipe: &Recipe,
    report: &Report,
    output_directory: &Path,
) -> Result<()> {
    let mut license_links = Vec::new();
    for file_name in LICENSE_FILES {
        let path = source_directory.join(file_name);
        if path.is_file() {
            write_synced_file(&output_directory.join(file_name), &fs::read(&path).in_file(&path)?)?;
            license_links.push(format!("[{file_name}]({file_name})"));
        }
    }

    let mut front_matter = extract_license_entries(&read_source_model_card(source_directory));
    let license_notice = if !license_links.is_empty() {
        format!("The source model's license applies: see {}.", license_links.join(", "))
    } else if !front_matter.is_empty() {
        "The source model's license, given in the metadata above, applies.".into()
    } else {
        "The source model's license applies. Its files do not specify one.".into()
    };
    front_matter.extend(repo_id.map(|repo_id| format!("base_model: {repo_id}\nbase_model_relation: quantized")));
    front_matter.push(format!("tags: [lowbit, {}]", recipe.quant));

    let method = match recipe.calibration {
        _ if !recipe.is_calibrated() => "round-to-nearest (RTN)",
        Calibration::Own => "GPTQ calibrated on model-generated text",
        _ => "GPTQ calibrated on a text file",
    };
    let layout = recipe.dialect.map_or("lowbit".into(), |dialect| dialect.to_string());
    let model_card = format!(
        "---\n{front_matter}\n---\n\n\
         # {title} in {quant}\n\n\
         Quantized by lowbit {version}, using {method}. Checkpoint layout: {layout}.\n\n\
         ```text\n{report}```\n\n\
         `kl` is the KL divergence from the source model in float32, in nats, and `top1` is the top-1 token \
         agreement. Neither includes 4-bit activation quantization, which adds further error.\n\n\
         {license_notice}\n",
        front_matter = front_matter.join("\n"),
        title = repo_id.unwrap_or("Model"),
        quant = recipe.quant,
        version = env!("CARGO_PKG_VERSION"),
    );
    write_synced_file(&output_directory.join(MODEL_CARD_FILE), model_card.as_bytes())
}

/// Returns the source's model card, or an empty string if it is missing or unreadable.
fn read_source_model_card(source_directory: &Path) -> String {
    let path = source_directory.join(MODEL_CARD_FILE);
    match fs::read(&path) {
        Ok(contents) => String::from_utf8_lossy_owned(contents),
        Err(error) => {
            if error.kind() != ErrorKind::NotFound {
                tracing::warn!(path = %path.display(), %error, "failed to read the source's model card");
            }
            String::new()
        }
    }
}

/// Returns the lines of the license entries in the YAML front matter of `model_card`, including continuation lines.
fn extract_license_entries(model_card: &str) -> Vec<String> {
    let mut lines = model_card.trim_start_matches('\u{feff}').trim_start().lines().map(str::trim_end);
    if lines.next() != Some(FRONT_MATTER_DELIMITER) {
        return Vec::new();
    }

    let mut license_lines = Vec::new();
    let mut is_in_license_entry = false;
    for line in lines.take_while(|&line| line != FRONT_MATTER_DELIMITER) {
        let is_continuation = line.starts_with([' ', '-']);
        if !is_continuation {
            // The prefix matches both the US and the British spelling.
            is_in_license_entry = line.to_lowercase().starts_with("licen");
        }
        if is_in_license_entry {
            license_lines.push(line.into());
        }
    }
    license_lines
}
