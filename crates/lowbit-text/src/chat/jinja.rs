//! Compiles and renders a Jinja template, in an environment like that of transformers' `apply_chat_template`.

use lowbit_formats::InFile;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior, Value};

use super::namespace::create_namespace;
use super::source::TemplateSource;
use super::tojson::format_json;

/// The template's name in error messages. It has no file extension, so minijinja does not auto-escape.
const TEMPLATE_NAME: &str = "chat_template";
/// The maximum number of instructions in one rendering. Templates are untrusted input.
const MAX_RENDER_FUEL: u64 = 10_000_000;

/// The message that a template passed to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct TemplateException(String);

#[derive(Debug)]
pub struct JinjaTemplate {
    environment: Environment<'static>,
    source: TemplateSource,
}

impl JinjaTemplate {
    /// Compiles `source`. `special_tokens` maps variable names, such as `bos_token`, to token texts.
    pub fn compile(source: TemplateSource, special_tokens: &[(&str, &str)]) -> lowbit_formats::Result<Self> {
        let mut environment = create_environment().in_file(&source.path)?;
        for &(name, text) in special_tokens {
            environment.add_global(name.to_owned(), text);
        }
        environment.add_template_owned(TEMPLATE_NAME, preprocess_source(&source.text)).in_file(&source.path)?;
        Ok(Self { environment, source })
    }

    pub fn source(&self) -> &str {
        &self.source.text
    }

    /// Renders the template with the JSON object `variables` as its context.
    pub fn render(&self, variables: &serde_json::Value) -> lowbit_formats::Result<String> {
        use lowbit_formats::Error;

        if variables["messages"][0].is_null() {
            return Err(Error::Input("messages must contain at least one message".into()));
        }
        let context = Value::from(Serde(variables));
        let rendered = self.environment.get_template(TEMPLATE_NAME).and_then(|template| template.render(context));
        rendered.map_err(|error| match find_template_exception(&error) {
            Some(exception) => Error::Input(format!("the model's chat template rejected the messages: {exception}")),
            None => Error::file(&self.source.path, &error),
        })
    }
}

/// Creates an environment with transformers' whitespace settings, filters and functions.
fn create_environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(MAX_RENDER_FUEL));
    // In Python, `schema.items` is a method and so has attributes, where minijinja finds an undefined value.
    environment.set_undefined_behavior(UndefinedBehavior::Chainable);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);

    environment.add_global("add_generation_prompt", true);
    environment.add_global("documents", ());
    environment.add_global("tools", ());
    environment.add_function("namespace", create_namespace);
    environment.add_filter("tojson", format_json);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", format_current_time);
    // Templates test `tools is iterable`. Python's `None` is not iterable, but minijinja's is.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    Ok(environment)
}

/// Rewrites the parts of a template's `source` that minijinja does not read as transformers does.
///
/// Jinja normalizes line endings to `\n`. A `generation` block marks assistant tokens for training, and at inference
/// time it is only a variable scope, so it becomes a `with` block.
fn preprocess_source(source: &str) -> String {
    let is_tag_padding = |character: char| character.is_whitespace() || character == '-' || character == '+';
    let replace_generation_tag = |segment: &str| {
        let tag = segment.split_once("%}").map(|(tag, _)| tag.trim_matches(is_tag_padding));
        match tag {
            Some("generation" | "endgeneration") => segment.replacen("generation", "with", 1),
            _ => segment.to_owned(),
        }
    };
    source.replace("\r\n", "\n").split_inclusive("{%").map(replace_generation_tag).collect()
}

/// Returns the exception that the template raised, if that is what caused `error`.
fn find_template_exception(error: &Error) -> Option<&TemplateException> {
    let mut sources = std::iter::successors(std::error::Error::source(error), |&source| source.source());
    sources.find_map(|source| source.downcast_ref())
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(TemplateException(message)))
}

fn format_current_time(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}
