//! The `lowbit serve` command.

use std::env::VarError;
use std::net::{AddrParseError, IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use serde_json::json;

use crate::cli::arguments::{ModelArguments, SpeculationArguments, parse_byte_count, reject_flags};
use crate::cli::device::{create_count_parser, on_device};
use crate::cli::{Report, terminal};
use crate::fanout::{Encoder, ModelPaths, Search};
use crate::server::{
    ServedEncoder, ServedLanguageModel, ServedModels, ServedSearch, Server, ServerConfig, wait_for_shutdown_signal,
};
use crate::{Backend, EngineOptions, Error, LoadOptions, Result};

const API_KEY_VARIABLE: &str = "LOWBIT_API_KEY";

#[derive(Args)]
#[command(mut_arg("model", |model| model.required(false).default_value("").hide_default_value(true)))]
#[command(group = ArgGroup::new("models").args(["model", "encoder", "fanout"]).required(true).multiple(true))]
pub struct ServeCommand {
    /// IP address to listen on; a non-loopback address requires an API key
    #[arg(long, value_name = "ADDRESS", default_value_t = ServerConfig::default().address, value_parser = parse_address)]
    host: IpAddr,
    /// TCP port to listen on; 0 selects a free port
    #[arg(long, default_value_t = ServerConfig::default().port)]
    port: u16,
    /// Key that clients must send; may be repeated. Set LOWBIT_API_KEY to one or more keys, separated by spaces, to keep
    /// them out of the process list
    #[arg(long, value_name = "KEY")]
    api_key: Vec<String>,
    /// Serve a non-loopback address without authentication
    #[arg(long, conflicts_with = "api_key")]
    no_api_key: bool,
    /// Additional host name to accept in the Host and Origin headers, such as a reverse proxy's; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// sentence-transformers model to serve at /v1/embeddings
    #[arg(long, value_name = "MODEL")]
    encoder: Option<String>,
    /// Output directory of `lowbit fanout train` to serve at /v1/fanout
    #[arg(long, value_name = "DIR")]
    fanout: Option<PathBuf>,
    /// KV cache memory budget, such as 4GB [default: half of the free memory, or of what --memory leaves]
    #[arg(long = "cache", value_name = "SIZE", value_parser = parse_byte_count, help_heading = "Scheduling")]
    cache_bytes: Option<usize>,
    /// Maximum number of sequences in a batch
    #[arg(long = "batch", value_name = "N", value_parser = create_count_parser(), help_heading = "Scheduling")]
    #[arg(default_value_t = EngineOptions::default().max_running_requests)]
    max_running_requests: usize,
    /// Maximum number of queued sequences; further requests get status 429
    #[arg(long = "queue", value_name = "N", value_parser = create_count_parser(), help_heading = "Scheduling")]
    #[arg(default_value_t = EngineOptions::default().max_waiting_requests)]
    max_waiting_requests: usize,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    speculation: SpeculationArguments,
}

impl ServeCommand {
    pub fn run(mut self) -> Result<Report> {
        let server = Server::bind(self.build_server_config()?)?;
        let load_options = self.model.build_load_options()?;
        self.resolve_model_argument();
        let models = self.load_models(load_options)?;

        let address = server.get_local_address()?;
        let print_address = || terminal::print_note(format_args!("listening on http://{address}"));
        server.run(models, wait_for_shutdown_signal(print_address))?;
        Ok(Report { text: String::new(), json: json!({}) })
    }

    fn list_api_keys(&self) -> Result<Vec<String>> {
        if self.no_api_key || !self.api_key.is_empty() {
            return Ok(self.api_key.clone());
        }
        match std::env::var(API_KEY_VARIABLE) {
            Ok(keys) if keys.trim().is_empty() => {
                Err(Error::Input(format!("{API_KEY_VARIABLE} is set but has no key")))
            }
            Ok(keys) => Ok(keys.split_whitespace().map(String::from).collect()),
            Err(VarError::NotPresent) => Ok(Vec::new()),
            // The message omits the value, which is a secret.
            Err(VarError::NotUnicode(_)) => Err(Error::Input(format!("{API_KEY_VARIABLE} is not valid UTF-8"))),
        }
    }

    fn build_server_config(&self) -> Result<ServerConfig> {
        let config = ServerConfig {
            address: self.host,
            port: self.port,
            api_keys: self.list_api_keys()?,
            allows_unauthenticated: self.no_api_key,
            allowed_hosts: self.allow_host.clone(),
        };

        if config.is_missing_api_key() {
            return Err(Error::Input(format!(
                "--host {} is not a loopback address; set {API_KEY_VARIABLE}, or pass --no-api-key to disable \
                 authentication",
                self.host
            )));
        }
        Ok(config)
    }

    /// Treats the `MODEL` argument as `--fanout` or `--encoder` if it names a fan-out directory or an encoder.
    fn resolve_model_argument(&mut self) {
        let path = Path::new(&self.model.model);
        if self.fanout.is_none() && path.is_dir() && ModelPaths::new(path).search_config.exists() {
            self.fanout = Some(std::mem::take(&mut self.model.model).into());
        } else if self.encoder.is_none() && Encoder::is_encoder_name(&self.model.model) {
            self.encoder = Some(std::mem::take(&mut self.model.model));
        }
    }

    fn load_models(&self, options: LoadOptions) -> Result<ServedModels> {
        let has_language_model = !self.model.model.is_empty();
        if !has_language_model {
            self.reject_language_model_flags()?;
        }

        let mut models = ServedModels::default();
        if let Some(name) = &self.encoder {
            let progress = options.progress.clone();
            let encoder = on_device!(self.model.device, |D| Encoder::load_on(name, D::open_crew(&options)?, progress))?;
            models.encoder = Some(ServedEncoder { name: get_served_name(name), encoder });
        }
        if let Some(directory) = &self.fanout {
            let search = Search::open(directory, &options.cpu)?;
            let query_encoder = search.index().load_optional_encoder(&options.cpu, options.progress.clone())?;
            models.search = Some(ServedSearch { search, query_encoder });
        }
        if has_language_model {
            models.language_model = Some(on_device!(self.model.device, |D| self.load_language_model::<D>(options))?);
            self.model.device.print_unused_gpu_note();
        }
        Ok(models)
    }

    /// Returns an error for any flag that has no effect without a language model.
    fn reject_language_model_flags(&self) -> Result<()> {
        if self.encoder.is_none() {
            self.model.build_cpu_only_options("search")?;
        }
        self.model.build_unquantized_options("search")?;
        reject_flags(
            "search",
            &[("--draft", self.speculation.draft.is_some()), ("--cache", self.cache_bytes.is_some())],
        )
    }

    fn load_language_model<D: Backend>(&self, options: LoadOptions) -> Result<ServedLanguageModel> {
        let model = self.model.load_with::<D>(&LoadOptions { draft: self.speculation.draft.clone(), ..options })?;
        let engine = model.engine(EngineOptions {
            cache_bytes: self.cache_bytes,
            max_running_requests: self.max_running_requests,
            max_waiting_requests: self.max_waiting_requests,
        })?;

        let max_context_length = engine.max_context_length();
        if max_context_length < model.decoder().spec().max_context_length {
            terminal::print_note(format_args!(
                "note: the KV cache budget limits the context to {max_context_length} tokens"
            ));
        }

        Ok(ServedLanguageModel {
            name: get_served_name(&self.model.model),
            spec: model.decoder().spec().clone(),
            weight_summary: model.decoder().summary().clone(),
            engine,
            chat_template: model.find_chat_template()?.cloned(),
            default_sampling: model.load_sampling_defaults()?,
            no_speculation: self.speculation.no_speculation,
        })
    }
}

fn parse_address(text: &str) -> Result<IpAddr, AddrParseError> {
    if text.eq_ignore_ascii_case("localhost") {
        Ok(Ipv4Addr::LOCALHOST.into())
    } else {
        text.trim_matches(['[', ']']).parse()
    }
}

/// Returns the name that clients see: a Hub repository's name, or only the last component of a local path.
fn get_served_name(model: &str) -> String {
    let local_path = Path::new(model).canonicalize().ok();
    match local_path.as_deref().and_then(Path::file_name) {
        Some(file_name) => file_name.to_string_lossy().into_owned(),
        None => model.into(),
    }
}
