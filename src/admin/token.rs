//! The secret that opens the admin API. It lives in the state directory.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, str::FromStr};

use anyhow::{Context, anyhow};
use http::HeaderValue;

use crate::config::TOKEN_FILE;

const LENGTHS: std::ops::RangeInclusive<usize> = 16..=256;

#[derive(Clone)]
pub struct Token(String);

impl Token {
    pub fn path(state_dir: &Path) -> PathBuf {
        state_dir.join(TOKEN_FILE)
    }

    /// The state directory's token, made if there is none, and readable by this user alone.
    pub fn establish(state_dir: &Path) -> anyhow::Result<Self> {
        fs::create_dir_all(state_dir).with_context(|| {
            format!("cannot create {state_dir:?} (choose another with state_dir or --state-dir)")
        })?;
        let path = Self::path(state_dir);
        let protect = || {
            if !path.try_exists()? {
                create(state_dir, &path)?;
            }
            if fs::metadata(&path)?.permissions().mode() & 0o077 != 0 {
                tracing::warn!("others could read {path:?}; delete it and restart for a new token");
                fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            }
            io::Result::Ok(())
        };
        let token = protect()
            .map_err(Into::into)
            .and_then(|()| Self::read(&path));
        token.map_err(|error| {
            anyhow!(
                "cannot use {path:?}: {error:#}; check that state_dir is writable, or delete the \
                 file to get a new token"
            )
        })
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut text = String::new();
        (File::open(path)?.take(2 * *LENGTHS.end() as u64)).read_to_string(&mut text)?;
        text.parse().map_err(anyhow::Error::msg)
    }

    pub(super) fn header(&self) -> anyhow::Result<HeaderValue> {
        let mut value = HeaderValue::try_from(format!("Bearer {}", self.0))?;
        value.set_sensitive(true);
        Ok(value)
    }

    pub(super) fn is_in(&self, authorization: &HeaderValue) -> bool {
        let parts = authorization
            .to_str()
            .ok()
            .and_then(|it| it.split_once(' '));
        parts.is_some_and(|(scheme, offered)| {
            // These hashes compare in constant time, and hide the token's length too.
            let hash = |text: &str| blake3::hash(text.trim().as_bytes());
            scheme.eq_ignore_ascii_case("bearer") && hash(offered) == hash(&self.0)
        })
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if LENGTHS.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
            Ok(Self(text.into()))
        } else {
            Err("a token is 16 to 256 ASCII characters, with no spaces")
        }
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Token(..)")
    }
}

fn create(state_dir: &Path, path: &Path) -> io::Result<()> {
    let secret: [u8; 32] = crate::auth::random();
    // It has mode 0600 from the start.
    let mut draft = tempfile::NamedTempFile::new_in(state_dir)?;
    writeln!(draft, "{}", crate::origin::hex(&secret))?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
        _ => File::open(state_dir)?.sync_all(),
    }
}
