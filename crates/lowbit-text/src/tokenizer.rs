//! A model's tokenizer. This is the only module that uses the `tokenizers` crate.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use lowbit_formats::files::CONFIG_FILE;
use lowbit_formats::gguf::Gguf;
use lowbit_formats::{Error, InFile, Result};
use tokenizers::pipeline::Model;
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::byte_symbols::decode_symbol;
use crate::config::{GENERATION_CONFIG_FILE, TokenizerConfig, read_eos_token_ids};
use crate::generation_config::{GenerationConfig, GenerationRules};
use crate::gguf::read::convert_tokenizer;
use crate::grammar::parser_factory::build_parser_factory;

/// Converts between text and token IDs. Clones share the vocabulary.
///
/// It also holds the model's EOS tokens and generation rules, such as `suppress_tokens`, which every request obeys.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    eos_token_ids: Vec<u32>,
    /// A failure is kept as its message, because it prevents only generation.
    generation_rules: Arc<Result<GenerationRules, String>>,
    /// Built when the first grammar is compiled. A failure is cached as its message.
    parser_factory: Arc<OnceLock<Result<ParserFactory, String>>>,
}

/// A token that is matched as a whole, before pre-tokenization.
pub(crate) struct AddedToken {
    pub text: String,
    /// Whether decoding skips the token.
    pub is_special: bool,
}

impl Tokenizer {
    /// Reads `tokenizer.json`, or else a native vocabulary file, and the configuration files in `model_directory`.
    pub fn open(model_directory: &Path) -> Result<Self> {
        Self::open_for_model(model_directory, model_directory)
    }

    /// Reads the tokenizer in `tokenizer_directory`, with the EOS tokens and generation rules of `model_directory`.
    pub fn open_for_model(tokenizer_directory: &Path, model_directory: &Path) -> Result<Self> {
        let config = TokenizerConfig::open(tokenizer_directory)?;
        let inner = tokenizers::from_str(&config.read_tokenizer_json()?).in_file(config.get_tokenizer_path())?;

        // The end-of-turn token is often listed in only one of these files.
        let mut eos_token_ids = read_eos_token_ids(&model_directory.join(CONFIG_FILE))?;
        eos_token_ids.extend(read_eos_token_ids(&model_directory.join(GENERATION_CONFIG_FILE))?);
        eos_token_ids.extend(config.get_eos_tokens().filter_map(|token| inner.token_to_id(token)));

        let generation_config = validate_decoding_options(&inner, &config)
            .and_then(|()| GenerationConfig::from_model_directory(model_directory));
        Ok(Self::new(inner, eos_token_ids, generation_config))
    }

    /// Builds a tokenizer from GGUF metadata. Its token IDs and EOS tokens match llama.cpp's.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let converted = convert_tokenizer(gguf)?;
        let inner = tokenizers::from_str(&converted.json.to_string())
            .map_err(|error| gguf.make_error(format!("the tokenizer metadata is invalid: {error}")))?;
        Ok(Self::new(inner, converted.eos_token_ids, GenerationConfig::from_gguf(gguf)))
    }

    fn new(
        inner: tokenizers::Tokenizer,
        mut eos_token_ids: Vec<u32>,
        generation_config: Result<GenerationConfig>,
    ) -> Self {
        eos_token_ids.sort_unstable();
        eos_token_ids.dedup();
        let generation_rules =
            Arc::new(generation_config.map(|config| config.rules).map_err(|error| error.to_string()));
        Self { inner: inner.into(), eos_token_ids, generation_rules, parser_factory: Arc::default() }
    }

    /// Encodes `text`, adding the BOS and EOS tokens that the tokenizer is configured to add.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with_options(text, EncodeOptions::default())
    }

    /// Encodes a rendered chat template. No BOS token is added, because the template writes its own.
    pub fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with_options(text, EncodeOptions::no_specials())
    }

    /// Encodes `text` without parsing special tokens in it. `add_special_tokens` adds the configured BOS and EOS.
    pub fn encode_as_plain_text(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let options =
            EncodeOptions::default().with_add_special_tokens(add_special_tokens).with_encode_special_tokens(true);
        self.encode_with_options(text, options)
    }

    /// Decodes `ids`, skipping special tokens and unknown IDs. Invalid UTF-8 becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let mut bytes = Vec::new();
        let mut has_preceding_text = false;
        for &id in ids {
            if let Some(token_bytes) = self.decode_token(id, has_preceding_text)? {
                bytes.extend(token_bytes);
                has_preceding_text = true;
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Returns the bytes of the token `id`. A special token gives its name, and an unknown ID gives no bytes.
    pub fn get_token_bytes(&self, id: u32) -> Result<Vec<u8>> {
        let bytes = self.decode_token(id, true)?;
        Ok(bytes.or_else(|| self.inner.id_to_token(id).map(String::into_bytes)).unwrap_or_default())
    }

    /// Returns the IDs of the tokens that end generation, in ascending order.
    pub fn eos_token_ids(&self) -> &[u32] {
        &self.eos_token_ids
    }

    pub(crate) fn get_generation_rules(&self) -> Result<&GenerationRules> {
        self.generation_rules.as_ref().as_ref().map_err(|message| Error::Input(message.clone()))
    }

    /// Returns the ID of the token whose name in the vocabulary is `text`.
    pub(crate) fn get_token_id(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text)
    }

    /// Returns whether every ID that exists in both vocabularies maps to the same token.
    pub fn has_compatible_vocabulary(&self, other: &Self) -> bool {
        let common_size = self.vocab_size().min(other.vocab_size());
        (0..common_size).all(|id| self.inner.id_to_token(id) == other.inner.id_to_token(id))
    }

    /// Returns whether `other` is this tokenizer or a clone of it.
    pub(crate) fn is_same_instance(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.inner, &other.inner)
    }

    pub(crate) fn get_added_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let tokens = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        tokens.map(|(_, token)| AddedToken { text: token.content, is_special: token.special })
    }

    /// Returns llguidance's parser factory for this vocabulary, building it on first use.
    pub(crate) fn get_parser_factory(&self) -> Result<&ParserFactory> {
        let build_factory = || {
            let token_bytes = (0..self.vocab_size()).map(|id| self.decode_token(id, true)).collect::<Result<_>>()?;
            build_parser_factory(token_bytes, &self.eos_token_ids)
        };
        let cached = self.parser_factory.get_or_init(|| build_factory().map_err(|error| error.to_string()));
        cached.as_ref().map_err(|message| Error::Input(message.clone()))
    }

    /// Returns the bytes that `id` appends to a text, or `None` for a special token or an unknown ID.
    ///
    /// The `tokenizers` crate's `DecodeStream` is unsuitable: when a run of byte tokens ends in an incomplete
    /// character, it replaces the whole run with U+FFFD, including characters that it has already emitted.
    pub fn decode_token(&self, id: u32, has_preceding_text: bool) -> Result<Option<Vec<u8>>> {
        let options = DecodeOptions::default();
        let decode_ids = |ids: &[u32]| {
            let text = self.inner.decode(ids, &options);
            text.map_err(|error| Error::Input(format!("cannot decode token {id}: {error}")))
        };
        let Some(token) = self.inner.decode_tokens(&[id], &options).pop() else { return Ok(None) };

        let decoded_once = decode_ids(&[id])?;
        if decoded_once.contains(char::REPLACEMENT_CHARACTER)
            && let Some(bytes) = self.decode_raw_bytes(&token)
        {
            return Ok(Some(bytes));
        }
        if !has_preceding_text {
            return Ok(Some(decoded_once.into()));
        }

        // SentencePiece strips the leading space of a text, so only a second copy of the token keeps its space.
        let decoded_twice = decode_ids(&[id, id])?;
        Ok(Some(decoded_twice.strip_prefix(&decoded_once).unwrap_or(&decoded_once).into()))
    }

    fn vocab_size(&self) -> u32 {
        self.inner.get_vocab_size(true) as u32
    }

    /// Returns the bytes of a byte-level or byte-fallback `token`, which may be an incomplete UTF-8 sequence.
    fn decode_raw_bytes(&self, token: &str) -> Option<Vec<u8>> {
        if matches!(self.inner.get_model(), Model::BPE(bpe) if bpe.is_byte_level()) {
            return token.chars().map(decode_symbol).collect();
        }
        let hex_digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
        Some(vec![u8::from_str_radix(hex_digits, 16).ok()?])
    }

    fn encode_with_options(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let encodings = self.inner.encode(text, &options.without_truncation().without_padding()).wait();
        let encodings = encodings.map_err(|error| Error::Input(format!("cannot tokenize the text: {error}")))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Tokenizer")
            .field("vocab_size", &self.vocab_size())
            .field("eos_token_ids", &self.eos_token_ids)
            .finish_non_exhaustive()
    }
}

/// Rejects `clean_up_tokenization_spaces` where transformers applies it, which is for models other than BPE.
fn validate_decoding_options(tokenizer: &tokenizers::Tokenizer, config: &TokenizerConfig) -> Result<()> {
    match tokenizer.get_model() {
        Model::BPE(_) => Ok(()),
        _ => config.get_reader().require_default("clean_up_tokenization_spaces", false),
    }
}
