//! Workarounds for the tokenizer metadata of Microsoft's published BitNet GGUF file.

use lowbit_formats::gguf::Gguf;

/// A substring of the placeholder chat template in the published file, with which the model's output is incoherent.
const PLACEHOLDER_TEMPLATE_MARKER: &str = "BITNETAssistant";

/// The chat format that BitNet was trained on.
const CHAT_TEMPLATE: &str = "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content | trim }}\
    <|eot_id|>{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}";

pub fn is_bitnet(gguf: &Gguf) -> bool {
    matches!(gguf.get("general.architecture"), Ok(Some("bitnet-b1.58" | "bitnet-25")))
}

/// Returns BitNet's real chat template if `source` is the placeholder, and otherwise `source`.
pub fn replace_placeholder_template<'a>(gguf: &Gguf, source: &'a str) -> &'a str {
    if is_bitnet(gguf) && source.contains(PLACEHOLDER_TEMPLATE_MARKER) { CHAT_TEMPLATE } else { source }
}
