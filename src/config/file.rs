//! Reads a config file, and traces each fault in it to a line.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use toml::de::{DeTable, DeValue};

use super::entry::Entry;
use super::{ClusterConfig, Config, Invalid, Machine, Settings, document};

/// Room for thousands of datasets. Anything larger is some other file, named by mistake.
const LARGEST: u64 = 1 << 20;

/// A fault in a config file.
#[derive(Debug, thiserror::Error)]
pub struct Error {
    path: PathBuf,
    line: Option<usize>,
    problem: String,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let line = self.line.map(|n| format!(":{n}")).unwrap_or_default();
        write!(f, "{}{line}: {}", self.path.display(), self.problem)
    }
}

/// A config file whose keys and values are well formed.
pub struct File {
    path: PathBuf,
    text: String,
    /// Where each key stands in `text`.
    offsets: HashMap<String, usize>,
    settings: Settings,
}

impl File {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let error = |line, problem: String| Error {
            path: path.into(),
            line,
            problem,
        };
        let mut bytes = Vec::new();
        fs::File::open(path)
            .and_then(|file| file.take(LARGEST + 1).read_to_end(&mut bytes))
            .map_err(|cause| error(None, format!("cannot read the config file: {cause}")))?;
        let text = decode(&bytes).map_err(|(line, problem)| error(line, problem.into()))?;

        let table = DeTable::parse(text).map_err(|fault| {
            let line = fault
                .span()
                .map(|span| line_at(text.as_bytes(), span.start));
            let written = line.and_then(|line| text.lines().nth(line - 1));
            error(line, syntax(fault.message(), written.unwrap_or_default()))
        })?;
        let root = DeValue::Table(table.into_inner());
        let root = Entry::root(&root);
        let mut file = Self {
            path: path.into(),
            text: text.into(),
            offsets: root.offsets().into_iter().collect(),
            settings: Settings::default(),
        };
        file.settings = document::settings(&root).map_err(|invalid| file.locate(&invalid))?;
        Ok(file)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Checks the settings against a machine. Relative paths start at the file's directory.
    pub fn resolve(&self, machine: &Machine) -> Result<Config, Error> {
        let config = self.settings.resolve(&self.base(), machine);
        let own = self.base().join(self.path.file_name().unwrap_or_default());
        let config = config.and_then(|config| config.check_unshared(&own).map(|()| config));
        config.map_err(|invalid| self.locate(&invalid))
    }

    /// As [`Self::resolve`], for a node that already runs.
    pub fn resolve_again(mut self, machine: &Machine) -> Result<Config, Error> {
        if let Some(cluster) = &mut self.settings.cluster {
            cluster.is_running = true;
        }
        self.resolve(machine)
    }

    /// The one setting that a command needs in order to find a node's token.
    pub fn state_dir(&self, machine: &Machine) -> Result<PathBuf, Error> {
        let state_dir = self.settings.state_dir(&self.base(), machine);
        state_dir.map_err(|problem| self.locate(&Invalid::new("state_dir", problem)))
    }

    /// All that a command needs in order to reach the catalog, on any machine.
    pub fn cluster(&self) -> Result<Option<ClusterConfig>, Error> {
        let cluster = self.settings.cluster.as_ref();
        let cluster = cluster.map(|it| it.resolve(&self.base())).transpose();
        cluster.map_err(|invalid| self.locate(&invalid))
    }

    fn base(&self) -> PathBuf {
        let path = std::path::absolute(&self.path).unwrap_or_else(|_| self.path.clone());
        path.parent().unwrap_or(&path).into()
    }

    /// Points at the key or, if the file leaves it out, at the nearest table around it.
    pub fn locate(&self, invalid: &Invalid) -> Error {
        let mut keys = std::iter::successors(Some(invalid.key.as_str()), |key| {
            key.rsplit_once(['.', '[']).map(|(parent, _)| parent)
        });
        let offset = keys.find_map(|key| self.offsets.get(key));
        Error {
            path: self.path.clone(),
            line: offset.map(|&offset| line_at(self.text.as_bytes(), offset)),
            problem: format!("{}: {}", invalid.key.escape_debug(), invalid.problem),
        }
    }
}

fn decode(bytes: &[u8]) -> Result<&str, (Option<usize>, &'static str)> {
    if bytes.len() as u64 > LARGEST {
        return Err((None, "a config file ends at 1MiB; is this the right file?"));
    }
    if let [0xff, 0xfe, ..]
    | [0xfe, 0xff, ..]
    | [1..=127, 0, 1..=127, 0, ..]
    | [0, 1..=127, 0, 1..=127, ..] = bytes
    {
        return Err((None, "the file is in UTF-16; save it as UTF-8"));
    }
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = line_at(bytes, error.valid_up_to());
        (Some(line), "this is not UTF-8; save the file as UTF-8")
    })?;
    if text.contains('\r') && !text.contains('\n') {
        return Err((Some(1), "lines end in a lone CR; save them with LF or CRLF"));
    }
    Ok(text.trim_start_matches('\u{feff}'))
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&b| b == b'\n').count()
}

/// Adds the key and a fix to the parser's message. The value is left out: it may be a secret.
fn syntax(message: &str, line: &str) -> String {
    let fix = if message.contains("duplicate") {
        "set it once"
    } else if line.starts_with("```") {
        "remove the Markdown fence"
    } else if line.contains(['“', '”', '‘', '’']) {
        "use straight quotes"
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "replace the no-break space with a plain one"
    } else {
        "write TOML, like memory = \"8GiB\""
    };
    let line = line.trim_start_matches(|c: char| c.is_whitespace() || matches!(c, '[' | '{'));
    let is_key = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.');
    match line.split(|c| !is_key(c)).next() {
        // A long word by itself is no key. It may be a token, in a file that was named by mistake.
        Some(key) if !key.is_empty() && (key.len() < 16 || line.contains(['=', ']', ' '])) => {
            format!("{key}: {message}; {fix}")
        }
        _ => format!("{message}; {fix}"),
    }
}
