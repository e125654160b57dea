//! Selects one GGUF model among the files of a directory or repository, by file name.

use std::collections::BTreeMap;

use lowbit_formats::gguf::GgufFileName;

/// Substrings that mark a GGUF file as a vision projector or an importance matrix, not a language model.
const AUXILIARY_FILE_MARKERS: [&str; 2] = ["mmproj", "imatrix"];
/// The letters before the first digit of a quantization type, as in `Q4_K_M`, `BF16`, `MXFP4_MOE` and `I2_S`.
const TYPE_PREFIXES: [&str; 12] = ["Q", "IQ", "TQ", "PQ", "PTQ", "F", "BF", "FP", "MXFP", "NVFP", "I", "TL"];
/// The characters that delimit a quantization type. `_` is excluded so that `Q4_0_4_4` does not match `Q4_0`.
const SEPARATORS: [char; 3] = ['-', '.', '/'];

/// The GGUF models in a file list. A split model counts once, even if a merged copy is also present.
pub(super) struct GgufVariants<'a>(Vec<GgufFileName<'a>>);

impl<'a> GgufVariants<'a> {
    /// `files` are relative paths with `/` separators. Hidden files and paths that could escape the root are skipped.
    pub fn from_files(files: &'a [String]) -> Self {
        let names = files.iter().filter(|file| is_model_path(file)).filter_map(|file| GgufFileName::parse(file));
        let names_by_stem: BTreeMap<_, _> = names.map(|name| (name.stem, name)).collect();
        Self(names_by_stem.into_values().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the files of the only variant that matches `requested`, first as a quantization type and then as a
    /// suffix of the file stem. If `requested` is `None`, every variant matches.
    pub fn select_files(&self, requested: Option<&str>) -> Option<Vec<String>> {
        let requested = requested.map(str::to_uppercase);
        let find_unique = |is_match: fn(&str, &str) -> bool| {
            let mut matches = self.0.iter().filter(|name| {
                requested.as_ref().is_none_or(|requested| is_match(&name.stem.to_uppercase(), requested))
            });
            matches.next().filter(|_| matches.next().is_none())
        };
        let name = find_unique(|stem, requested| find_type(stem) == Some(requested));
        Some(name.or_else(|| find_unique(has_delimited_suffix))?.list_parts().collect())
    }

    /// Lists the `TYPE` that selects each variant: its quantization type if that is unique, or else its stem.
    pub fn format_labels(&self) -> String {
        let stems: Vec<_> = self.0.iter().map(|name| name.stem.to_uppercase()).collect();
        let types: Vec<_> = stems.iter().map(|stem| find_type(stem)).collect();
        let is_unique = |label: &&str| types.iter().filter(|&&other| other == Some(label)).count() == 1;
        let labels = self.0.iter().zip(&types).map(|(name, label)| label.filter(is_unique).unwrap_or(name.stem));
        labels.collect::<Vec<_>>().join(", ")
    }
}

fn is_model_path(path: &str) -> bool {
    let file_name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    let is_safe =
        |component: &str| !component.is_empty() && !component.starts_with('.') && !component.contains(['\\', ':']);
    path.split('/').all(is_safe) && !AUXILIARY_FILE_MARKERS.iter().any(|marker| file_name.contains(marker))
}

/// Returns the last quantization type in an uppercase `stem`.
fn find_type(stem: &str) -> Option<&str> {
    let is_type = |text: &&str| {
        let first_digit = text.find(|character: char| character.is_ascii_digit());
        first_digit.is_some_and(|index| TYPE_PREFIXES.contains(&&text[..index]))
    };
    stem.rsplit(SEPARATORS).find_map(|segment| {
        let suffixes = segment.match_indices('_').map(|(index, _)| &segment[index + 1..]);
        [segment].into_iter().chain(suffixes).find(is_type)
    })
}

fn has_delimited_suffix(stem: &str, suffix: &str) -> bool {
    stem.strip_suffix(suffix).is_some_and(|prefix| prefix.is_empty() || prefix.ends_with(SEPARATORS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn type_selects_exactly_its_variant() {
        let files = [
            "../m-Q2_K.gguf",
            "._m-Q4_0.gguf",
            "Q8_0/m-00002-of-00002.gguf",
            "a-Q6_K.gguf",
            "b-Q6_K.gguf",
            "ggml-model-i2_s.gguf",
            "m-BF16.gguf",
            "m-F16-IQ4_XS-imat.gguf",
            "m-Q4_0.gguf",
            "m-Q4_0_4_4.gguf",
            "m-Q5_0-00001-of-00002.gguf",
            "m-Q5_0.gguf",
            "m-UD-Q4_K_XL.gguf",
            "m-f16.imatrix.gguf",
            "m_q4_k_m.GGUF",
            "mmproj-m-F16.gguf",
        ];
        let files = files.map(String::from);
        let variants = GgufVariants::from_files(&files);
        let labels = "Q8_0, a-Q6_K, b-Q6_K, I2_S, BF16, IQ4_XS, Q4_0, Q4_0_4_4, Q5_0, Q4_K_XL, Q4_K_M";
        assert_eq!(variants.format_labels(), labels);
        assert!(labels.split(", ").all(|label| variants.select_files(Some(label)).is_some()));
        for (requested, expected) in [
            ("q4_0", "m-Q4_0.gguf"),
            ("Q4_K_M", "m_q4_k_m.GGUF"),
            ("Q5_0", "m-Q5_0.gguf"),
            ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
            ("Q8_0", "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf"),
        ] {
            assert_eq!(variants.select_files(Some(requested)).unwrap().join(" "), expected);
        }
        for requested in [None, Some("F16"), Some("Q2_K"), Some("Q4_K"), Some("Q4_XS"), Some("Q6_K"), Some("K_M")] {
            assert_eq!(variants.select_files(requested), None, "{requested:?}");
        }
    }
}
