//! Questions to the origin about one name or one directory, and how long it has to answer them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::future::try_join;

use super::names::check_name;
use super::record::{Base, Meta};
use super::{Error, Kind, Share, lock};
use crate::origin::{self, Described, Object};

/// How long the origin has to answer when the share knows an older answer, and when it does not.
const SHORT_WAIT: Duration = Duration::from_secs(5);
const LONG_WAIT: Duration = Duration::from_secs(30);
/// After it has failed, older answers are given for this long with no question.
const REST: Duration = Duration::from_secs(5);
const ATTEMPTS: u32 = 3;
const PAUSE: Duration = Duration::from_millis(50);

/// What the origin has under a name.
pub struct Found {
    pub kind: Kind,
    /// A directory needs no marker.
    pub object: Option<Object>,
    /// A listing has none.
    pub meta: Option<Meta>,
}

impl Found {
    fn described(kind: Kind, found: Option<Described>) -> Self {
        let meta = found.as_ref().map(|it| Meta::from(&it.labels));
        Self {
            kind,
            meta: Some(meta.unwrap_or_default()),
            object: found.map(|it| it.object),
        }
    }
}

impl Share {
    /// A directory hides a file of the same name.
    pub(super) async fn find(
        &self,
        path: &str,
        known: Option<&Base>,
    ) -> Result<Option<Found>, origin::Error> {
        if let Some(known) = known
            && let Some(found) = self.tree.describe(path).await?
            && Base::from(&found.object) == *known
        {
            return Ok(Some(Found::described(Kind::File, Some(found))));
        }
        let prefix = format!("{path}/");
        match try_join(self.tree.describe(path), self.has_keys(&prefix)).await? {
            (_, true) => {
                let marker = self.tree.describe(&prefix).await?;
                Ok(Some(Found::described(Kind::Directory, marker)))
            }
            (file, false) => Ok(file.map(|file| Found::described(Kind::File, Some(file)))),
        }
    }

    pub(super) async fn has_keys(&self, prefix: &str) -> Result<bool, origin::Error> {
        let mut token = None;
        loop {
            let page = self.tree.level(prefix, token.as_deref(), 1).await?;
            if !page.objects.is_empty() || page.next.is_none() || page.next == token {
                return Ok(!page.objects.is_empty());
            }
            token = page.next;
        }
    }

    /// What lies directly under a prefix and has a name that a file could have.
    pub(super) async fn level(
        &self,
        prefix: &str,
        has_old: bool,
    ) -> Result<HashMap<String, Found>, Error> {
        let most = self.most_nodes / 2;
        let (mut found, mut token, mut seen) = (HashMap::new(), None::<String>, 0);
        loop {
            let page = || self.tree.level(prefix, token.as_deref(), most + 1);
            let page = self.ask(has_old, page).await?;
            // An empty page counts too, so that a store cannot keep this going for ever.
            seen += page.objects.len().max(1);
            if seen > most {
                let (name, prefix) = (&self.config.name, origin::quoted(prefix.as_bytes()));
                tracing::warn!(
                    "share {name} cannot list {prefix}: it has over {most} entries; raise `memory`"
                );
                return Err(Error::TooMany);
            }
            for object in page.objects {
                let rest = object
                    .key
                    .strip_prefix(prefix.as_bytes())
                    .unwrap_or_default();
                let (name, kind) = match rest.strip_suffix(b"/") {
                    Some(name) => (name, Kind::Directory),
                    None => (rest, Kind::File),
                };
                let Ok(name) = check_name(name).map(String::from) else {
                    continue;
                };
                if kind == Kind::Directory || !found.contains_key(&name) {
                    let (object, meta) = ((kind == Kind::File).then_some(object), None);
                    found.insert(name, Found { kind, object, meta });
                }
            }
            token = page.next;
            if token.is_none() {
                return Ok(found);
            }
        }
    }

    /// Puts a question to the origin, with little patience if the share `has_old` answers.
    pub(super) async fn ask<T, F>(&self, has_old: bool, ask: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, origin::Error>>,
    {
        let silent = || Error::Unavailable("the origin does not answer".into());
        if has_old && lock(&self.unanswered).is_some_and(|time| time.elapsed() < REST) {
            return Err(silent());
        }
        let attempts = async {
            for _ in 1..ATTEMPTS {
                match ask().await {
                    Err(origin::Error::Transient(_)) => tokio::time::sleep(PAUSE).await,
                    outcome => return outcome,
                }
            }
            ask().await
        };
        let outcome = match tokio::time::timeout(wait_for(has_old), attempts).await {
            Ok(outcome) => outcome.map_err(Error::from),
            Err(_) => Err(silent()),
        };
        let has_failed = matches!(outcome, Err(Error::Unavailable(_)));
        *lock(&self.unanswered) = has_failed.then(Instant::now);
        outcome
    }
}

pub fn wait_for(has_old: bool) -> Duration {
    if has_old { SHORT_WAIT } else { LONG_WAIT }
}
