//! A `[dataset.NAME]` table that comes from a command and not from a file.
//!
//! It is checked by the code that checks a file, so each setting works in both or in neither.

use std::path::Path;

use serde::{Deserialize, Serialize};
use toml::Value;
use toml::de::{DeTable, DeValue};

use super::entry::Entry;
use super::{DatasetConfig, DatasetSettings, Invalid, Source, document, keys};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DatasetTable(toml::Table);

impl DatasetTable {
    /// Every key that a dataset takes.
    pub fn keys() -> &'static [&'static str] {
        keys::DATASET.known
    }

    /// Whether a key takes true or false.
    pub fn is_switch(key: &str) -> bool {
        Self::takes(key, true.into())
    }

    pub fn with_source(source: &str) -> Self {
        Self([("source".into(), source.into())].into_iter().collect())
    }

    /// Sets a key from words on a command line, where text, numbers and lists look alike.
    pub fn set(&mut self, key: &str, words: &[&str]) {
        let value = match *words {
            [word] if Self::takes(key, word.into()) => word.into(),
            [word] => word.parse().unwrap_or_else(|_| word.into()),
            _ => words.to_vec().into(),
        };
        self.0.insert(key.into(), value);
    }

    /// Checks the settings. A relative source starts at `base`, and is then written out in full.
    pub fn resolve(&mut self, name: &str, base: &Path) -> Result<DatasetConfig, Invalid> {
        let config = self.read(name)?.resolve(base)?;
        if let Source::Directory(path) = &config.source {
            let problem = "the path is not UTF-8; serve it through a symbolic link";
            let path = path.to_str();
            let path = path.ok_or(Invalid::new(format!("dataset.{name}.source"), problem))?;
            self.0
                .insert("source".into(), format!("file://{path}").into());
        }
        Ok(config)
    }

    fn takes(key: &str, value: Value) -> bool {
        let mut table = Self::with_source("");
        table.0.insert(key.into(), value);
        table.read("").is_ok()
    }

    fn read(&self, name: &str) -> Result<DatasetSettings, Invalid> {
        let invalid = |problem: String| Invalid::new(format!("dataset.{name}"), problem);
        let within = |key: &str, table| toml::Table::from_iter([(key.into(), Value::Table(table))]);
        let text = toml::to_string(&within("dataset", within(name, self.0.clone())));
        let text = text.map_err(|error| invalid(error.to_string()))?;
        let root = DeTable::parse(&text).map_err(|error| invalid(error.message().into()))?;
        let mut settings = document::settings(&Entry::root(&DeValue::Table(root.into_inner())))?;
        (settings.datasets.pop()).ok_or_else(|| invalid("it has no settings".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_takes_the_type_that_its_key_needs() {
        let mut table = DatasetTable::with_source("s3://b/x");
        table.set("region", &["123"]);
        table.set("anonymous", &["true"]);
        assert_eq!(table.0["region"], "123".into());
        assert_eq!(table.0["anonymous"], true.into());
        table.resolve("a.b", Path::new("/")).unwrap();
        assert!(DatasetTable::is_switch("anonymous") && !DatasetTable::is_switch("region"));
    }

    #[test]
    fn a_relative_source_is_saved_in_full() {
        let mut table = DatasetTable::with_source("src");
        let base = env!("CARGO_MANIFEST_DIR");
        let config = table.resolve("a", Path::new(base)).unwrap();
        assert_eq!(table.resolve("a", Path::new("/")).unwrap(), config);
    }
}
