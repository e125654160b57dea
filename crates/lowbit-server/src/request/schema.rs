//! Parses the JSON schema that a request sets for its response.

use std::sync::Arc;

use lowbit_text::{Grammar, ResponseSchema, ResponseSpec, ResponseStart};
use serde::Deserialize;
use serde_json::{Value, json};

use super::RequestFields;
use crate::error::ApiError;

/// The `response_format` of chat completions, which is also the `text.format` of the Responses API.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResponseFormat {
    Text,
    JsonObject {
        /// llama.cpp's extension.
        schema: Option<Value>,
    },
    JsonSchema {
        /// Chat completions nest the definition in this field, and the Responses API does not.
        json_schema: Option<SchemaDefinition>,
        #[serde(flatten)]
        flat_definition: SchemaDefinition,
    },
}

#[derive(Deserialize)]
pub struct SchemaDefinition {
    schema: Option<Value>,
    strict: Option<bool>,
}

impl ResponseFormat {
    pub fn into_schema(self) -> Option<ResponseSchema> {
        match self {
            Self::Text => None,
            Self::JsonObject { schema } => {
                Some(ResponseSchema { schema: schema.unwrap_or_else(|| json!({ "type": "object" })), is_strict: false })
            }
            Self::JsonSchema { json_schema, flat_definition } => {
                let SchemaDefinition { schema, strict } = json_schema.unwrap_or(flat_definition);
                Some(ResponseSchema { schema: schema.unwrap_or_else(|| json!({})), is_strict: strict == Some(true) })
            }
        }
    }
}

/// Removes `response_format` and `schema`, whose names in llama.cpp and vLLM are `json_schema` and `guided_json`.
pub fn take_response_schema(fields: &mut RequestFields) -> Result<Option<ResponseSchema>, ApiError> {
    fields.rename("json_schema", "schema")?;
    fields.rename("guided_json", "schema")?;
    let schema = fields.take_optional("schema")?.map(|schema| ResponseSchema { schema, is_strict: true });
    let format_schema = fields.take_optional("response_format")?.and_then(ResponseFormat::into_schema);

    if schema.is_some() && format_schema.is_some() {
        return Err(ApiError::from_invalid_field("schema", "set either schema or response_format, not both"));
    }
    Ok(schema.or(format_schema))
}

/// Returns the grammar that enforces `schema` after a prompt that no chat template rendered.
pub fn build_completion_grammar(schema: ResponseSchema) -> Grammar {
    if schema.is_strict {
        return Grammar::Json(schema.schema);
    }
    let spec = ResponseSpec { start: ResponseStart::InContent, schema: Some(schema), ..ResponseSpec::default() };
    Grammar::Response(Arc::new(spec))
}
