//! Builds small chat templates around the part that a test is about.

/// Renders each call in the Hermes format.
pub const HERMES_CALLS: &str = "{% for call in calls %}{{ '\\n' if not loop.first }}<tool_call>\n\
    {\"name\": \"{{ call.name }}\", \"arguments\": {{ call.arguments | tojson }}}\n</tool_call>{% endfor %}";
/// Renders each argument between tags that do not tell its type.
pub const XML_CALLS: &str = "{% for call in calls %}<tool_call>\n<function={{ call.name }}>\n\
    {% for key, value in call.arguments | items %}<parameter={{ key }}>\n\
    {{ value | tojson if value is mapping else value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}";
pub const THINK_BLOCK: &str =
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}";
pub const CONTENT: &str = "{{ message.content }}";
pub const TOOL_LIST: &str = "{% if tools %}<|turn|>tools: {{ tools | tojson }}</s>{% endif %}";

/// Returns a template that lists tools, and renders an assistant's `message` with the concatenation of `parts`.
/// `calls` has the message's functions. `generation_suffix` ends the generation prompt.
pub fn build_template(parts: &[&str], generation_suffix: &str) -> String {
    [
        TOOL_LIST,
        "{% for message in messages %}<|turn|>{{ message.role }}:{% if message.role == 'assistant' %}",
        "{% set calls = (message.tool_calls or []) | map(attribute='function') | list %}",
        &parts.concat(),
        "{% else %}{{ message.content }}{% endif %}</s>{% endfor %}",
        "{% if add_generation_prompt %}<|turn|>assistant:",
        generation_suffix,
        "{% endif %}",
    ]
    .concat()
}
