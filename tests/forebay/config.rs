//! Config files: what they come to, and what is said about a bad one.

use std::fs;

use forebay::internals::config::{BucketSource, Config, DriveConfig, File, Machine, Source};
use tempfile::TempDir;

fn load(dir: &TempDir, text: impl AsRef<[u8]>) -> Result<Config, String> {
    let machine = Machine {
        cpus: vec![0, 1, 2, 3, 8, 9],
        parallelism: 6,
        memory: 16 << 30,
        state_dir: Some("/var/lib/forebay".into()),
    };
    let path = dir.path().join("forebay.toml");
    fs::write(&path, text).unwrap();
    let config = File::read(&path).and_then(|file| file.resolve(&machine));
    config.map_err(|error| error.to_string())
}

const FULL: &str = r#"
state_dir = "state"
cores = [2, 8]
memory = "8 gib"

[cache]
ram = 0
drives = [{ path = "./cache", size = "100GB" }]

[listen]
tcp = ["192.0.2.1:4420", "[::1]:0"]
admin = "localhost:1"

[dataset.imagenet]
source = "s3://b/train"
endpoint = "http://127.0.0.1:9000/"
region = "us-east-1"
anonymous = true
"#;

#[test]
fn every_key_takes_effect_and_paths_start_at_the_file() {
    let dir = TempDir::new().unwrap();
    let config = load(&dir, FULL).unwrap();
    assert_eq!(config.state_dir, dir.path().join("state"));
    assert_eq!(config.cores, [2, 8]);
    assert_eq!((config.budget.memory, config.budget.ram), (8 << 30, 0));
    let drive = DriveConfig {
        path: dir.path().join("cache"),
        size: Some(100_000_000_000),
    };
    assert_eq!(config.drives, [drive]);
    assert_eq!(
        format!("{:?}", config.listen.tcp),
        "[192.0.2.1:4420, [::1]:0]"
    );
    assert_eq!(config.listen.admin.to_string(), "127.0.0.1:1");
    assert_eq!(config.datasets[0].name, "imagenet");
    let source = BucketSource {
        bucket: "b".into(),
        prefix: "train/".into(),
        endpoint: Some("http://127.0.0.1:9000".into()),
        region: Some("us-east-1".into()),
        anonymous: true,
        version_ids: false,
    };
    assert_eq!(config.datasets[0].source, Source::S3(source));
}

#[test]
fn a_source_is_all_that_is_required() {
    let config = load(&TempDir::new().unwrap(), "dataset.a.source = 's3://b'").unwrap();
    assert_eq!(config.cores, [3, 8, 9]);
    assert_eq!(config.budget.memory, 4 << 30);
    assert_eq!(format!("{:?}", config.listen.tcp), "[127.0.0.1:4420]");
    assert_eq!(config.listen.admin.to_string(), "127.0.0.1:9420");
}

#[test]
fn default_memory_grows_to_hold_the_ram_tier() {
    let config = load(&TempDir::new().unwrap(), "cache.ram = '6G'").unwrap();
    assert_eq!(
        (config.budget.ram, config.budget.memory),
        (6 << 30, 8 << 30)
    );
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    let dir = TempDir::new().unwrap();
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(
        load(&dir, windows(FULL)).unwrap(),
        load(&dir, FULL).unwrap()
    );
    let error = load(&dir, windows("\n\nmemory = 1")).unwrap_err();
    assert!(error.contains("forebay.toml:3: memory"), "{error}");
}

#[test]
fn a_fault_is_named_by_file_line_key_and_fix() {
    let drives = |list: &str| format!("[cache]\ndrives = [\n{list}\n]");
    let cluster = |rest: &str| format!("[cluster]\ncatalog = 's3://b/c'\n{rest}");
    let dataset = |line: &str| format!("[dataset.a]\nsource = 's3://b'\n{line}");
    let twice = "{ path = 'a', size = '1G' },\n{ path = 'sub/../a', size = '1G' }";
    #[rustfmt::skip]
    let cases: &[(&str, &str, &str)] = &[
        ("\nmemroy = '1G'", "2: memroy", "did you mean `memory`?"),
        ("[datasets.a]\nsource = 's3://b'", "1: datasets", "did you mean `dataset`?"),
        ("[cache]\nmemory = '1G'", "2: cache.memory", "move it above the first"),
        ("colour = 1", "1: colour", "state_dir, cores, memory"),
        ("\"\\u001b[2J\" = 1", "1: \\u{1b}[2J", "unknown key"),
        ("\nmemory = 8GiB", "2: memory", "memory = \"8GiB\""),
        ("memory = “8GiB”", "1: memory", "straight quotes"),
        ("memory = 1\nmemory = 2", "2: memory", "set it once"),
        ("memory = 'lots'", "1: memory", "like \"8GiB\""),
        ("memory = -1", "1: memory", "out of range"),
        ("memory = '64MiB'", "1: memory", "at least 114MiB"),
        ("cores = [0]\nmemory = '1G'\n[cache]\nram = '1G'", "4: cache.ram", "at least 1139MiB"),
        ("cores = 4", "1: cores", "like [2, 3]"),
        ("cores = []", "1: cores", "name a CPU"),
        ("cores = [\n1,\n5]", "3: cores[1]", "choose from 0-3,8-9"),
        ("cores = [1, 1]", "1: cores[1]", "list it once"),
        ("state_dir = 'forebay.toml/x'", "1: state_dir", "name a directory"),
        ("state_dir = '$HOME/x'", "1: state_dir", "write the whole path"),
        (&drives("{ path = 'new' }"), "3: cache.drives[0].path", "give a size"),
        (&drives("{ size = '1G' }"), "3: cache.drives[0]", "`path` is missing"),
        (&drives("{ path = 'a', size = '16MB' }"), "3: cache.drives[0].size", "at least 16MiB"),
        (&drives("{ path = 'sub', size = '1G' }"), "3: cache.drives[0].path", "neither a file"),
        (&drives("{ path = '/dev/nvme99n9', size = '1G' }"), "3: cache.drives[0].path", "lsblk"),
        (&drives(twice), "4: cache.drives[1].path", "list it once"),
        (&drives("{ pci = '5e:00' }"), "3: cache.drives[0].pci", "drives list"),
        (&drives("{ path = 'a', pci = '5e:00.0' }"), "3: cache.drives[0].pci", "take one out"),
        (&drives("{ pci = '5e:00.0' }, { pci = '0000:5E:00.0' }"), "3: cache.drives[1].pci", "list it once"),
        ("[listen]\ntcp = ['0.0.0.0:1',\n'127.0.0.1:1']", "3: listen.tcp[1]", "its own port"),
        ("[listen]\ntcp = '127.0.0.1:9420'", "2: listen.tcp", "its own port"),
        ("[listen]\nadmin = '127.0.0.1:4420'", "2: listen.admin", "its own port"),
        ("[listen]\ntcp = [4420]", "2: listen.tcp[0]", "like \"127.0.0.1:4420\""),
        ("[listen]\nnfs = ['127.0.0.1:4420']", "2: listen.nfs[0]", "give each its own port"),
        ("[nfs]\nclients = ['gpu1']", "2: nfs.clients[0]", "not an address or a network"),
        ("[nfs]\nclients = []", "2: nfs.clients", "the list is empty"),
        ("[nfs]\nlease = '1s'", "2: nfs.lease", "write from"),
        #[cfg(feature = "rdma")]
        ("[listen]\nrdma = ['0.0.0.0']", "2: listen.rdma[0]", "an address of each RDMA interface"),
        #[cfg(not(feature = "rdma"))]
        ("[listen]\nrdma = ['192.0.2.1']", "2: listen.rdma[0]", "--features rdma"),
        ("[cluster]\nnode = 'a'", "1: cluster", "`catalog` is missing"),
        (&cluster("nodes = { a = '192.0.2.1' }"), "1: cluster", "`node` is missing"),
        (&cluster("node = 'a'"), "1: cluster", "`nodes` is missing"),
        (&cluster("node = 'a'\nnodes = { b = '192.0.2.1' }"), "3: cluster.node", "not in `nodes`"),
        (&cluster("node = 'a'\nnodes = { a = '0.0.0.0' }"), "4: cluster.nodes.a", "hosts can reach"),
        (&cluster("node = 'a'\nnodes = { a = '192.0.2.1', 'b c' = '192.0.2.2' }"), "4: cluster.nodes.b c", "cannot name a node"),
        (&cluster("node = 'a'\nnodes = { a = '192.0.2.1', b = '192.0.2.1' }"), "4: cluster.nodes.b", "address of a too"),
        ("[cluster]\ncatalog = 'ftp://x'\nnode = 'a'", "2: cluster.catalog", "not a known scheme"),
        ("\n[dataset.a]", "2: dataset.a", "`source` is missing"),
        ("[dataset]\nsource = 's3://b'", "2: dataset.source", "[dataset.NAME]"),
        ("[dataset.v1.2]\nsource = 's3://b'", "1: dataset.v1.2", "[dataset.\"v1.2\"]"),
        ("[dataset.'../a']\nsource = 's3://b'", "1: dataset.../a", "start with a letter"),
        ("[dataset.a]\nsource = 'gs://b'\nregion = 'x'", "3: dataset.a.region", "only to an s3://"),
        (&dataset("version_ids = 1"), "3: dataset.a.version_ids", "true or false"),
        ("[dataset.a]\nsource = 'b/train'", "2: dataset.a.source", "s3://bucket/prefix"),
        ("[dataset.a]\nsource = 'sub'\nregion = 'x'", "3: dataset.a.region", "remove it"),
        (&dataset("shards = 0"), "3: dataset.a.shards", "from 1 to 128"),
        (&dataset("shards = 129"), "3: dataset.a.shards", "from 1 to 128"),
        (&dataset("hosts = []"), "3: dataset.a.hosts", "no host could connect"),
        (&dataset("host = 'a'"), "3: dataset.a.host", "did you mean `hosts`"),
        (&dataset("hosts = ['gpu1']"), "3: dataset.a.hosts", "no [host.gpu1]"),
        (&dataset("hosts = ['nqn.a:*']"), "3: dataset.a.hosts[0]", "whole NQN"),
        ("[host.a]", "1: host.a", "/etc/nvme/hostnqn"),
        ("[host.a]\nkey = 1", "2: host.a.key", "save it in a file"),
        ("[host.a]\nnqn = 'nqn.a'\n[host.b]\nnqn = 'nqn.a'", "4: host.b.nqn", "host a has"),
        ("[host.a]\nnqn = 'nqn.a'\nnode_key_file = 'k'", "3: host.a.node_key_file", "add `key_file`"),
        ("[auth]\nrequired = true", "2: auth.required", "no host has a key"),
        ("[auth]\ndiscovery = true", "2: auth.discovery", "no host has a key"),
        ("dataset.a.source = 'AccountName=a;AccountKey=k'", "1: dataset.a.source", "a connection string"),
        ("[auth]\nhash = 'md5'", "2: auth.hash", "sha256"),
        ("[auth]\ndh_group = 'x'", "2: auth.dh_group", "ffdhe2048"),
        (&dataset("preload = ['a[']"), "3: dataset.a.preload", "cannot be a glob"),
        (&dataset("pin = [1]"), "3: dataset.a.pin[0]", "text in quotes"),
        (&dataset("refresh = '1 fortnight'"), "3: dataset.a.refresh", "not a duration"),
        (&dataset("retention = '999years'"), "3: dataset.a.retention", "forever"),
        (&dataset("endpoint = 'minio:9000'"), "3: dataset.a.endpoint", "http://"),
        (&dataset("secret_key = 'x'"), "3: dataset.a.secret_key", "AWS_SECRET_ACCESS_KEY"),
    ];
    let dir = TempDir::new().unwrap();
    fs::create_dir(dir.path().join("sub")).unwrap();
    for (text, place, fix) in cases {
        let error = load(&dir, text).expect_err(text);
        let start = format!("{}/forebay.toml:{place}: ", dir.path().display());
        assert!(
            error.starts_with(&start) && error.contains(fix),
            "{text}\n{error}"
        );
    }
}

#[test]
fn a_file_that_is_not_a_config_is_told_apart() {
    let dir = TempDir::new().unwrap();
    let utf16: Vec<u8> = FULL.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, expected) in [
        ([&[0xff, 0xfe], utf16.as_slice()].concat(), "UTF-16"),
        (utf16, "UTF-16"),
        (b"\n# caf\xe9".to_vec(), ":2: this is not UTF-8"),
        (vec![b'#'; 2 << 20], "1MiB"),
        ([b"a = ".as_slice(), &[b'['; 100_000]].concat(), ":1: a"),
    ] {
        let error = load(&dir, bytes).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}
