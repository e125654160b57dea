//! Download settings, read from the same environment variables as `huggingface_hub`.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use lowbit_formats::files::MAX_TEXT_BYTES;
use lowbit_formats::text::TextReader;

use super::proxy::ProxyConfig;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Users disable a timeout by setting a huge value, which would overflow when added to an `Instant`.
const MAX_TIMEOUT: Duration = Duration::from_hours(24);
/// The lock timeout exceeds the read timeout by this much, which covers the longest delay before a retry.
const LOCK_TIMEOUT_MARGIN: Duration = Duration::from_secs(80);

/// Does not implement `Debug`, so that the token cannot be logged.
#[derive(Clone)]
pub(super) struct HubConfig {
    /// The Hub's base URL, without a trailing slash.
    pub endpoint: String,
    pub token: Option<String>,
    pub proxy: Option<ProxyConfig>,
    pub cache_directory: PathBuf,
    pub is_offline: bool,
    /// The timeout for a whole metadata request.
    pub metadata_timeout: Duration,
    /// The timeout for connecting, and for each read, while a file is downloaded.
    pub read_timeout: Duration,
    /// The timeout for a blob's lock while the process that holds it makes no progress.
    pub lock_timeout: Duration,
    /// The delay before the first retry. It doubles with each further retry.
    pub initial_backoff: Duration,
    /// The size of the byte ranges that are downloaded in parallel.
    pub chunk_bytes: u64,
}

impl HubConfig {
    pub fn from_environment() -> Self {
        Self::from_variables(&|name| env::var_os(name))
    }

    /// Reads variables through `get_variable`.
    pub fn from_variables(get_variable: &dyn Fn(&str) -> Option<OsString>) -> Self {
        let variables = Variables { get_variable };
        let hf_home = variables.get_path("HF_HOME").unwrap_or_else(|| {
            variables.get_path("XDG_CACHE_HOME").unwrap_or_else(|| expand_tilde("~/.cache".into())).join("huggingface")
        });
        let cache_directory =
            variables.get_path("HF_HUB_CACHE").or_else(|| variables.get_path("HUGGINGFACE_HUB_CACHE"));
        let token_path = variables.get_path("HF_TOKEN_PATH").unwrap_or_else(|| hf_home.join("token"));
        let endpoint = variables.get_text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let read_timeout = variables.get_timeout("HF_HUB_DOWNLOAD_TIMEOUT");

        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: variables.read_token(token_path),
            proxy: ProxyConfig::from_variables(&endpoint, |name| variables.get_text(name)),
            cache_directory: cache_directory.unwrap_or_else(|| hf_home.join("hub")),
            is_offline: variables.get_flag("HF_HUB_OFFLINE"),
            metadata_timeout: variables.get_timeout("HF_HUB_ETAG_TIMEOUT"),
            read_timeout,
            lock_timeout: read_timeout + LOCK_TIMEOUT_MARGIN,
            initial_backoff: Duration::from_millis(500),
            chunk_bytes: 64 << 20,
        }
    }
}

/// Typed access to environment variables. An empty variable counts as unset.
struct Variables<'a> {
    get_variable: &'a dyn Fn(&str) -> Option<OsString>,
}

impl Variables<'_> {
    fn get_text(&self, name: &str) -> Option<String> {
        trim_to_nonempty(&(self.get_variable)(name)?.to_string_lossy())
    }

    fn get_path(&self, name: &str) -> Option<PathBuf> {
        (self.get_variable)(name).filter(|value| !value.is_empty()).map(|value| expand_tilde(value.into()))
    }

    fn get_flag(&self, name: &str) -> bool {
        self.get_text(name).is_some_and(|value| matches!(value.to_lowercase().as_str(), "1" | "on" | "yes" | "true"))
    }

    fn get_timeout(&self, name: &str) -> Duration {
        let Some(value) = self.get_text(name) else { return DEFAULT_TIMEOUT };
        match value.parse::<f64>() {
            Ok(seconds) if seconds > 0.0 => Duration::from_secs_f64(seconds.min(MAX_TIMEOUT.as_secs_f64())),
            _ => {
                tracing::warn!("{name} must be a positive number of seconds, not {value:?}; using {DEFAULT_TIMEOUT:?}");
                DEFAULT_TIMEOUT
            }
        }
    }

    /// Returns the token from the environment, or else from the file that `hf auth login` writes.
    fn read_token(&self, token_path: PathBuf) -> Option<String> {
        if self.get_flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return None;
        }
        if let Some(token) = self.get_text("HF_TOKEN").or_else(|| self.get_text("HUGGING_FACE_HUB_TOKEN")) {
            return Some(token);
        }
        if !token_path.exists() {
            return None;
        }
        match TextReader::open(&token_path, MAX_TEXT_BYTES).and_then(TextReader::read_to_end) {
            Ok(contents) => trim_to_nonempty(&contents),
            Err(error) => {
                tracing::warn!("cannot read the token file {error}");
                None
            }
        }
    }
}

fn trim_to_nonempty(text: &str) -> Option<String> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(str::to_owned)
}

fn expand_tilde(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(relative_path), Some(home_directory)) => home_directory.join(relative_path),
        _ => path,
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn parse_config(variables: &[(&str, &str)]) -> HubConfig {
        // The default token path is overridden, so that a test never reads the developer's token.
        let variables = [variables, &[("XDG_CACHE_HOME", "xdg")]].concat();
        HubConfig::from_variables(&|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
    }

    #[test]
    fn cache_directory_follows_the_precedence_of_huggingface_hub() {
        let variables = [("HF_HUB_CACHE", "new"), ("HUGGINGFACE_HUB_CACHE", "legacy"), ("HF_HOME", "home")];
        for (index, expected) in ["new", "legacy", "home/hub", "xdg/huggingface/hub"].into_iter().enumerate() {
            assert_eq!(parse_config(&variables[index..]).cache_directory, PathBuf::from(expected));
        }
        assert_eq!(parse_config(&[("HF_HOME", "~/hf")]).cache_directory, env::home_dir().unwrap().join("hf/hub"));
    }

    #[test]
    fn token_variable_overrides_token_file() {
        let directory = tempfile::tempdir().unwrap();
        let hf_home = ("HF_HOME", directory.path().to_str().unwrap());
        assert_eq!(parse_config(&[hf_home]).token, None);

        fs::write(directory.path().join("token"), "\u{feff}from_file\r\n").unwrap();
        assert_eq!(parse_config(&[hf_home, ("HF_TOKEN", "")]).token.unwrap(), "from_file");
        assert_eq!(parse_config(&[hf_home, ("HF_TOKEN", "from_variable")]).token.unwrap(), "from_variable");
        assert_eq!(parse_config(&[hf_home, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).token, None);
    }

    #[test]
    fn timeouts_are_clamped_and_invalid_values_use_the_default() {
        for (value, expected) in [
            ("300", Duration::from_secs(300)),
            ("99999999999999999999999", MAX_TIMEOUT),
            ("inf", MAX_TIMEOUT),
            ("0", DEFAULT_TIMEOUT),
            ("nan", DEFAULT_TIMEOUT),
            ("text", DEFAULT_TIMEOUT),
        ] {
            let config = parse_config(&[("HF_HUB_ETAG_TIMEOUT", value), ("HF_HUB_DOWNLOAD_TIMEOUT", value)]);
            assert_eq!([config.metadata_timeout, config.read_timeout], [expected; 2], "{value}");
        }
    }

    #[test]
    fn endpoint_and_offline_mode_are_read() {
        let config = parse_config(&[("HF_ENDPOINT", "https://mirror.invalid/hf/"), ("HF_HUB_OFFLINE", "True")]);
        assert_eq!(config.endpoint, "https://mirror.invalid/hf");
        assert!(config.is_offline);
    }
}
