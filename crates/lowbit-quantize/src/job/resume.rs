//! Decides what happens to the checkpoints that an interrupted job left in the staging directory.

use std::collections::{BTreeMap, BTreeSet};

use lowbit_formats::{Error, ProgressCallback, Result, Stage};
use lowbit_llm::{ModelFiles, Tensor};
use lowbit_storage::StagingDirectory;

use super::content_fingerprint::ContentFingerprint;
use super::metadata_fingerprint::MetadataFingerprint;
use crate::recipe::Recipe;
use crate::tensors::requires_unit_tensor_scale;

/// Another model differs in every shard, so an error lists only this many differences.
const MAX_LISTED_DIFFERENCE_COUNT: usize = 6;

/// Resumes the job in `staging` if it is this one, and otherwise starts this one.
///
/// The calibration of another job is never deleted, since it can be hours of work: that is an error that lists the
/// differences.
pub fn resume_or_start_job(
    staging: &StagingDirectory,
    source: &ModelFiles,
    recipe: &Recipe,
    tensors: &[Tensor],
    progress: &ProgressCallback,
) -> Result<()> {
    let fingerprint = ContentFingerprint::compute(source, recipe, progress)?;
    let Some(saved_text) = staging.read_saved_job()? else { return staging.start_job(&fingerprint.to_text()) };

    let differences = if let Some(saved) = ContentFingerprint::parse(&saved_text) {
        let differences = list_differences(&saved.inputs, &fingerprint.inputs);
        if !saved.is_calibrated && !differences.is_empty() {
            tracing::warn!("discarding an interrupted job without calibration: {}", format_differences(&differences));
            return staging.start_job(&fingerprint.to_text());
        }
        differences
    } else if let Some(saved) = MetadataFingerprint::parse(&saved_text)
        // The first release gave every matrix its own tensor scale.
        && !requires_unit_tensor_scale(&source.config, recipe.dialect, tensors)
    {
        list_differences(&saved.list_inputs(), &MetadataFingerprint::compute(source, recipe)?.list_inputs())
    } else {
        vec!["it was saved by a version of lowbit with another method".into()]
    };

    if differences.is_empty() {
        return progress.report_progress(Stage::Resuming, 1, 1);
    }
    let message = format!(
        "this directory holds the progress of another job ({}); repeat that job to resume it, or delete the directory \
         or choose another output to start this one",
        format_differences(&differences)
    );
    Err(Error::file(staging.root(), message))
}

fn list_differences(saved: &BTreeMap<String, String>, requested: &BTreeMap<String, String>) -> Vec<String> {
    let labels = BTreeSet::from_iter(saved.keys().chain(requested.keys()));
    let changed_labels = labels.into_iter().filter(|&label| saved.get(label) != requested.get(label));
    let describe_change = |label: &String| {
        let [saved_value, requested_value] =
            [saved, requested].map(|inputs| inputs.get(label).map_or("absent", String::as_str));
        format!("{label} was {saved_value} and is now {requested_value}")
    };
    changed_labels.map(describe_change).collect()
}

fn format_differences(differences: &[String]) -> String {
    let (listed, omitted) = differences.split_at(differences.len().min(MAX_LISTED_DIFFERENCE_COUNT));
    let listed = listed.join(", ");
    if omitted.is_empty() { listed } else { format!("{listed}, and {} more", omitted.len()) }
}
