//! The handlers that describe the server and its models: `/api/version`, `/api/tags`, `/api/ps` and `/api/show`.

use std::hash::{DefaultHasher, Hash, Hasher};

use axum::Json;
use lowbit_formats::Result;
use serde_json::{Value, json};

use crate::blocking::run_blocking;
use crate::error::ApiError;
use crate::models::{ServedEncoder, ServedLanguageModel};
use crate::request::RequestFields;
use crate::state::{ServerState, SharedState};

/// The release of ollama whose API these routes implement. Clients compare it with the minimum that they need.
const OLLAMA_VERSION: &str = "0.40.26";
/// The family that is reported for any encoder.
const ENCODER_FAMILY: &str = "encoder";

/// What ollama reports about a model.
struct ModelSummary<'a> {
    name: &'a str,
    family: &'a str,
    context_length: usize,
    embedding_length: usize,
    /// It is 0 for an encoder.
    parameter_count: usize,
    /// It is 0 for an encoder.
    byte_count: usize,
    /// The format that holds the most weights. It is empty for an encoder.
    quantization: String,
    capabilities: Vec<&'static str>,
}

pub async fn get_version() -> Json<Value> {
    Json(json!({ "version": OLLAMA_VERSION }))
}

/// Lists the models. All of them are loaded, so this serves both `/api/tags` and `/api/ps`.
pub async fn list_models(state: SharedState) -> Result<Json<Value>, ApiError> {
    let format_models = move || {
        let models = summarize_models(&state)?.into_iter().map(|model| {
            json!({
                "name": model.name,
                "model": model.name,
                "modified_at": state.format_start_time(),
                "size": model.byte_count,
                "digest": model.compute_digest(),
                "details": model.format_details(),
                "capabilities": model.capabilities,
                "context_length": model.context_length,
            })
        });
        Ok(Json(json!({ "models": Value::from_iter(models) })))
    };
    run_blocking(format_models).await
}

/// Describes the model with the requested name. As on every route, any other name means the server's main model.
pub async fn show_model(state: SharedState, mut fields: RequestFields) -> Result<Json<Value>, ApiError> {
    let name: Option<String> = fields.take_optional("model")?.or(fields.take_optional("name")?);
    let format_model = move || {
        let models = summarize_models(&state)?;
        let model = models.iter().find(|model| Some(model.name) == name.as_deref()).or(models.first());
        let model = model.ok_or_else(|| ApiError::from_missing_model("language model or encoder"))?;
        Ok(Json(json!({
            "modified_at": state.format_start_time(),
            "details": model.format_details(),
            "capabilities": model.capabilities,
            "model_info": {
                "general.architecture": model.family,
                "general.basename": model.name,
                "general.parameter_count": model.parameter_count,
                format!("{}.context_length", model.family): model.context_length,
                format!("{}.embedding_length", model.family): model.embedding_length,
            },
        })))
    };
    run_blocking(format_model).await
}

/// Returns the language model and then the encoder, if they are loaded. The first call may analyze the chat template.
fn summarize_models(state: &ServerState) -> Result<Vec<ModelSummary<'_>>> {
    let language_model = state.models.language_model.as_ref().map(ModelSummary::from_language_model).transpose()?;
    let encoder = state.models.encoder.as_ref().map(ModelSummary::from_encoder);
    Ok(language_model.into_iter().chain(encoder).collect())
}

impl<'a> ModelSummary<'a> {
    fn from_language_model(model: &'a ServedLanguageModel) -> Result<Self> {
        let mut capabilities = vec!["completion"];
        if let Some(template) = &model.chat_template {
            capabilities.push("tools");
            if template.supports_reasoning(model.engine.tokenizer())? {
                capabilities.push("thinking");
            }
        }

        let totals = model.weight_summary.sum_all();
        let largest_group = model.weight_summary.0.iter().max_by_key(|(_, totals)| totals.weight_count);
        Ok(Self {
            name: &model.name,
            family: &model.spec.model_type,
            context_length: model.engine.max_context_length(),
            embedding_length: model.spec.hidden_size,
            parameter_count: totals.weight_count,
            byte_count: totals.byte_count,
            quantization: largest_group.map(|((_, format), _)| format.to_string()).unwrap_or_default(),
            capabilities,
        })
    }

    fn from_encoder(model: &'a ServedEncoder) -> Self {
        Self {
            name: &model.name,
            family: ENCODER_FAMILY,
            context_length: model.encoder.max_sequence_length(),
            embedding_length: model.encoder.dimension(),
            parameter_count: 0,
            byte_count: 0,
            quantization: String::new(),
            capabilities: vec!["embedding"],
        }
    }

    fn format_details(&self) -> Value {
        let parameter_size = match self.parameter_count {
            0 => String::new(),
            count @ ..1_000_000_000 => format!("{:.2}M", count as f64 / 1e6),
            count => format!("{:.1}B", count as f64 / 1e9),
        };
        json!({
            "parent_model": "",
            "format": "lowbit",
            "family": self.family,
            "families": [self.family],
            "parameter_size": parameter_size,
            "quantization_level": self.quantization,
            "context_length": self.context_length,
            "embedding_length": self.embedding_length,
        })
    }

    /// Returns 64 hexadecimal digits that tell the models apart, as clients expect. They do not hash the weights.
    fn compute_digest(&self) -> String {
        let mut hasher = DefaultHasher::new();
        (self.name, &self.quantization, self.byte_count).hash(&mut hasher);
        format!("{:0<64x}", hasher.finish())
    }
}
