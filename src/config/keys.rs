//! The keys that each table of a config file takes, and what to say about any other.

use super::source::CREDENTIALS;

/// The keys of one kind of table.
pub struct Keys {
    /// Where the table is, for a key that was put in another.
    place: &'static str,
    pub known: &'static [&'static str],
}

pub const TOP: Keys = Keys {
    place: "above the first [table]",
    known: &[
        "state_dir",
        "cores",
        "memory",
        "cache",
        "listen",
        "nfs",
        "auth",
        "host",
        "dataset",
        "share",
        "cluster",
    ],
};
pub const CACHE: Keys = Keys {
    place: "under [cache]",
    known: &["ram", "drives"],
};
pub const DRIVE: Keys = Keys {
    place: "into an entry of cache.drives",
    known: &["path", "pci", "size"],
};
pub const LISTEN: Keys = Keys {
    place: "under [listen]",
    known: &["tcp", "rdma", "nfs", "admin"],
};
pub const NFS: Keys = Keys {
    place: "under [nfs]",
    known: &["clients", "lease"],
};
pub const AUTH: Keys = Keys {
    place: "under [auth]",
    known: &["required", "discovery", "hash", "dh_group"],
};
pub const HOST: Keys = Keys {
    place: "under [host.NAME]",
    known: &["nqn", "key_file", "node_key_file"],
};
pub const DATASET: Keys = Keys {
    place: "under [dataset.NAME]",
    known: &[
        "source",
        "format",
        "endpoint",
        "region",
        "anonymous",
        "version_ids",
        "refresh",
        "retention",
        "preload",
        "pin",
        "quota",
        "eviction",
        "prefetch",
        "hosts",
        "shards",
    ],
};
pub const SHARE: Keys = Keys {
    place: "under [share.NAME]",
    known: &[
        "source",
        "endpoint",
        "region",
        "write",
        "refresh",
        "quota",
        "clients",
        "root_squash",
        "owner",
    ],
};
pub const CLUSTER: Keys = Keys {
    place: "under [cluster]",
    known: &["catalog", "endpoint", "region", "node", "nodes"],
};

impl Keys {
    /// Says what to do about a key that is not one of these.
    pub fn advice(&self, key: &str) -> String {
        let tables = [
            TOP, CACHE, DRIVE, LISTEN, AUTH, HOST, DATASET, NFS, SHARE, CLUSTER,
        ];
        // `host` for `hosts`, or the other way round, is misspelt and not misplaced.
        let is_slip = |known: &&str| known.trim_end_matches('s') == key.trim_end_matches('s');
        if !self.known.iter().any(is_slip)
            && let Some(home) = tables.iter().find(|table| table.known.contains(&key))
        {
            return format!("unknown key here; move it {}", home.place);
        }
        let key = key.to_lowercase();
        if ["secret", "access", "password", "credential", "profile"]
            .iter()
            .any(|word| key.contains(word))
        {
            return format!("unknown key; {CREDENTIALS}");
        }
        let distances = (self.known.iter()).map(|k| (strsim::damerau_levenshtein(k, &key), k));
        match distances.min() {
            Some((distance, near)) if distance <= near.len() / 3 || key.starts_with(near) => {
                format!("unknown key; did you mean `{near}`?")
            }
            _ => format!("unknown key; the keys here are {}", self.known.join(", ")),
        }
    }
}
