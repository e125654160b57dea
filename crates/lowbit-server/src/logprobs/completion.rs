//! Log-probabilities in the formats of `/v1/completions`.

use lowbit_formats::Result;
use lowbit_llm::Logprobs;
use lowbit_text::Tokenizer;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::format_token_text;
use super::locator::LocatedToken;
use crate::json_body::LazyArray;

pub struct ScoredToken {
    pub token: LocatedToken,
    /// It is `None` for the first token of a prompt, which nothing predicts.
    pub logprobs: Option<Logprobs>,
}

/// Serializes as OpenAI's `logprobs` object, in which each array has one element for each token.
pub struct CompletionLogprobs {
    pub tokenizer: Tokenizer,
    pub tokens: Vec<ScoredToken>,
    /// The number of most probable tokens to list at each position, besides the actual one.
    pub top_count: usize,
}

/// Serializes as vLLM's `prompt_logprobs` array, in which each element maps token IDs to their log-probabilities.
pub struct PromptLogprobs(pub CompletionLogprobs);

/// A token that is listed at one position.
struct Candidate {
    id: u32,
    text: String,
    logprob: f32,
    rank: usize,
}

impl CompletionLogprobs {
    fn get_token_text(&self, position: &LocatedToken, id: u32) -> Result<String> {
        Ok(format_token_text(&position.decode_candidate(&self.tokenizer, id)?))
    }

    /// Returns a JSON object of the most probable tokens at a position and the actual one, or `None` if the position has
    /// no log-probabilities. Of two candidates with the same key, it keeps the more probable.
    fn format_candidates(
        &self,
        ScoredToken { token, logprobs }: &ScoredToken,
        format_member: impl Fn(Candidate) -> (String, Value),
    ) -> Result<Option<Map<String, Value>>> {
        let Some(logprobs) = logprobs else { return Ok(None) };
        let top_candidates = logprobs.top.iter().copied().zip(1..=self.top_count);

        let mut members = Map::new();
        for ((id, logprob), rank) in top_candidates.chain([((token.id, logprobs.sampled), logprobs.rank)]) {
            let (key, value) = format_member(Candidate { id, text: self.get_token_text(token, id)?, logprob, rank });
            members.entry(key).or_insert(value);
        }
        Ok(Some(members))
    }
}

impl Serialize for CompletionLogprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let get_text = |scored: &ScoredToken| self.get_token_text(&scored.token, scored.token.id);
        // Clients compare these with `top_logprobs`, whose JSON values are also widened to `f64`.
        let get_logprob =
            |scored: &ScoredToken| Ok(scored.logprobs.as_ref().map(|logprobs| f64::from(logprobs.sampled)));
        let format_top = |scored: &ScoredToken| {
            self.format_candidates(scored, |candidate| (candidate.text, candidate.logprob.into()))
        };
        let get_offset = |scored: &ScoredToken| Ok(scored.token.text_offset);

        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("tokens", &LazyArray(|| self.tokens.iter().map(get_text)))?;
        object.serialize_entry("token_logprobs", &LazyArray(|| self.tokens.iter().map(get_logprob)))?;
        object.serialize_entry("top_logprobs", &LazyArray(|| self.tokens.iter().map(format_top)))?;
        object.serialize_entry("text_offset", &LazyArray(|| self.tokens.iter().map(get_offset)))?;
        object.end()
    }
}

impl Serialize for PromptLogprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let format_member = |Candidate { id, text, logprob, rank }| {
            (id.to_string(), json!({ "logprob": logprob, "rank": rank, "decoded_token": text }))
        };
        LazyArray(|| self.0.tokens.iter().map(|scored| self.0.format_candidates(scored, format_member)))
            .serialize(serializer)
    }
}
