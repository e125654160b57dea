//! Builds llguidance's token trie for a vocabulary. All grammars of one tokenizer share it.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::api::ParserLimits;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use lowbit_formats::{Error, Result};

/// The lexer's work for one mask, and for the tokens up to the next one. A unit takes roughly 100 ns.
pub const STEP_LEXER_FUEL: u64 = 2_000_000;

/// Builds a parser factory. `token_bytes` is indexed by token ID, and has `None` for each special token.
pub fn build_parser_factory(token_bytes: Vec<Option<Vec<u8>>>, eos_token_ids: &[u32]) -> Result<ParserFactory> {
    let vocab_size = token_bytes.len() as u32;
    let eos_token_ids = Vec::from_iter(eos_token_ids.iter().copied().filter(|&id| id < vocab_size));
    let Some(&first_eos_token_id) = eos_token_ids.first() else {
        return Err(Error::Input("a schema or tools require a model that has an EOS token".into()));
    };

    // An EOS token is never text, even if the tokenizer does not mark it as special.
    let name_special_token = |id| [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat();
    let tokens = (0..).zip(token_bytes).map(|(id, bytes)| {
        bytes
            .filter(|bytes| !bytes.is_empty() && !eos_token_ids.contains(&id))
            .unwrap_or_else(|| name_special_token(id))
    });
    let trie = TokTrie::from(&TokRxInfo::new(vocab_size, first_eos_token_id), &Vec::from_iter(tokens))
        .with_eos_tokens(&eos_token_ids);

    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment)
        .map_err(|error| Error::Input(format!("the tokenizer does not support constrained decoding: {error}")))?;
    // llguidance's defaults assume that a mask delays every sequence, and that every token needs one.
    *factory.quiet().limits_mut() = ParserLimits {
        max_items_in_row: 16_384,
        step_max_items: 500_000,
        initial_lexer_fuel: 10_000_000,
        step_lexer_fuel: STEP_LEXER_FUEL,
        precompute_large_lexemes: false,
        verbose_errors: false,
        ..ParserLimits::default()
    };
    Ok(factory)
}

/// Returns the special tokens of `trie` other than EOS, in ascending order.
pub fn list_special_tokens(trie: &TokTrie) -> Vec<u32> {
    let is_special = |id: &u32| matches!(trie.token(*id), [TokTrie::SPECIAL_TOKEN_MARKER, _, ..]);
    (0..trie.vocab_size() as u32).filter(is_special).filter(|id| !trie.eos_tokens().contains(id)).collect()
}
