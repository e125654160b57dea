//! The pre-tokenizers of byte-level BPE, by their names in llama.cpp.

// These patterns are copied verbatim from the models' tokenizers, because the `tokenizers` crate selects its fast
// paths by comparing pattern strings.
pub const DIGIT_PATTERN: &str = r"\p{N}";
pub const GPT2_PATTERN: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub const LLAMA3_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35_PATTERN: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN_PATTERN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub const O200K_PATTERN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const KIMI_PATTERN: &str = concat!(
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_V3_PATTERNS: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
    concat!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"##,
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];
const DEEPSEEK_CODER_PATTERNS: [&str; 5] =
    [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+", DIGIT_PATTERN];

/// The pre-tokenizer that a value of `tokenizer.ggml.pre` selects.
pub struct PreTokenizer {
    /// The values that select it. The first is the one written on export.
    pub names: &'static [&'static str],
    /// Regular expressions, each of which splits the output of the previous one.
    pub patterns: &'static [&'static str],
    /// Whether a pre-token that is in the vocabulary is emitted directly, even if no merge produces it.
    pub ignore_merges: bool,
    /// The value of `add_bos_token` when the metadata does not set it.
    pub adds_bos_by_default: bool,
}

impl PreTokenizer {
    const fn new(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self { names, patterns, ignore_merges: false, adds_bos_by_default: false }
    }
}

pub const PRE_TOKENIZERS: [PreTokenizer; 13] = [
    PreTokenizer::new(&["gpt-2", "phi-2", "mpt", "olmo", "granite-docling"], &[GPT2_PATTERN]),
    PreTokenizer::new(&["smollm", "refact", "starcoder", "command-r", "minerva-7b"], &[DIGIT_PATTERN, GPT2_PATTERN]),
    PreTokenizer::new(&["qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"], &[QWEN2_PATTERN]),
    PreTokenizer::new(&["qwen35"], &[QWEN35_PATTERN]),
    PreTokenizer::new(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3_PATTERN]),
    PreTokenizer::new(&["deepseek-coder"], &DEEPSEEK_CODER_PATTERNS),
    PreTokenizer::new(&["deepseek-v3"], &DEEPSEEK_V3_PATTERNS),
    PreTokenizer::new(&["gpt-4o", "llama4", "minimax-m2"], &[O200K_PATTERN]),
    PreTokenizer::new(&["kimi-k2"], &[KIMI_PATTERN]),
    PreTokenizer { ignore_merges: true, ..PreTokenizer::new(&["qwen4"], &[QWEN35_PATTERN]) },
    PreTokenizer { ignore_merges: true, ..PreTokenizer::new(&["glm4", "glm5"], &[LLAMA3_PATTERN]) },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2"],
        patterns: &[LLAMA3_PATTERN],
        ignore_merges: true,
        adds_bos_by_default: true,
    },
    PreTokenizer {
        names: &["tekken", "pixtral"],
        patterns: &[TEKKEN_PATTERN],
        ignore_merges: true,
        adds_bos_by_default: true,
    },
];

/// Returns the name of a pre-tokenizer that splits text with `pattern` alone.
pub fn find_pattern_name(pattern: &str) -> Option<&'static str> {
    PRE_TOKENIZERS.iter().find(|candidate| candidate.patterns == [pattern]).map(|candidate| candidate.names[0])
}
