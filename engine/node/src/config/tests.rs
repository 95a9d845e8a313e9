use super::*;

const CPUS: [usize; 4] = [2, 3, 6, 7];
const CLUSTER: &str = "[cluster]\ntopology = 'both'\nseeds = { 1 = '127.0.0.1:7900', 2 = '127.0.0.2:7901' }\n";
const SECURED: &str = "[auth]\nadmin_token_file = 't'\n[tls]\ncertificate_file = 'c'\nkey_file = 'k'\n";

fn with_flags(text: &str, flags: &Flags) -> Result<Config, String> {
    Config::resolve(File::parse(text)?, flags, &CPUS, CPUS.len())
}

#[track_caller]
fn accepted(text: &str) -> Config {
    with_flags(text, &Flags::default()).unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn assert_refused(text: &str, parts: &[&str]) {
    let Err(error) = with_flags(text, &Flags::default()) else { panic!("accepted: {text}") };
    assert!(parts.iter().all(|part| error.contains(part)), "{parts:?} in: {error}");
}

#[test]
fn no_settings_make_one_open_node_on_loopback_with_every_cpu() {
    let config = accepted("");
    assert_eq!(config.http_address.to_string(), "127.0.0.1:7680");
    assert_eq!(config.quic_address.to_string(), "127.0.0.1:7700");
    assert_eq!((config.peer_address, config.cpus, config.http.local_only), (None, CPUS.to_vec(), true));
    assert_eq!(config.broker.data_dirs, [PathBuf::from("weirline-data")]);
}

#[test]
fn private_targets_are_allowed_by_default_only_on_loopback() {
    let allows = |text: &str| {
        let flags = Flags { insecure: true, ..Flags::default() };
        with_flags(text, &flags).unwrap().broker.delivery.allow_private_targets
    };
    assert!(allows("") && !allows("[webhooks]\nallow_private_targets = false"));
    assert!(!allows("[node]\nquic = '0.0.0.0:1'"));
    assert!(!allows("[auth]\nadmin_token_file = 'token'"));
    assert!(allows("[node]\nhttp = '0.0.0.0:1'\n[webhooks]\nallow_private_targets = true"));
}

#[test]
fn flags_override_the_file() {
    let file = "[node]\ndata_dir = ['a', 'b']\ncores = [6, 7]\nhttp = '127.0.0.5:1'\nquic = '127.0.0.5:2'";
    let http = "127.0.0.9:9".parse().ok();
    let config =
        with_flags(file, &Flags { data_dir: Some("c".into()), cores: Some(1), http, ..Flags::default() }).unwrap();
    assert_eq!((config.http_address.port(), config.quic_address.port()), (9, 2));
    assert_eq!((config.broker.data_dirs, config.broker.cores), (vec!["c".into()], 1));
}

#[test]
fn an_unknown_key_or_value_gives_its_line_and_the_nearest_one() {
    assert_refused("[node]\n\ndatadir = 'x'", &["line 3", "unknown key `datadir`", "did you mean `data_dir`?"]);
    assert_refused("[clutser]", &["did you mean `cluster`?"]);
    assert_refused("[auth]\nadmin_token = 'x'", &["did you mean `admin_token_file`?"]);
    assert_refused("[storage]\nSegmentBytes = 1", &["did you mean `segment_bytes`?"]);
    assert_refused("[cluster]\ntopology = 'sticky'", &["did you mean `sticky_local_pull`?"]);
}

#[test]
fn durations_and_sizes_may_have_units() {
    let text = "limits = { event_bytes = '2MiB' }\n[storage]\nscrub_bytes_per_s = \"1.5 MB\" # slow\n\
                [timing]\nrequest_timeout_ms = '1m30s'\n";
    let Settings { limits, storage, timing, .. } = accepted(text).broker;
    assert_eq!((limits.event_bytes, storage.scrub_bytes_per_s), (2 << 20, 1_500_000));
    assert_eq!(timing.request_timeout(), Duration::from_secs(90));
    assert_refused(&format!("{text}lease_ms = '2MiB'"), &["line 6", "lease_ms", "such as 500ms"]);
    assert_refused(&format!("{text}leas_ms = '2s'"), &["line 6", "did you mean `lease_ms`?"]);
}

#[test]
fn a_file_may_have_a_byte_order_mark_and_crlf_but_must_be_utf8() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}[node]\r\nid = 4\r\n").unwrap();
    assert_eq!(File::load(file.path()).unwrap().node.id, Some(4));
    std::fs::write(&file, b"\xff\xfe[\0").unwrap();
    assert!(File::load(file.path()).err().unwrap().to_string().contains("save it as UTF-8"));
}

#[test]
fn a_token_loses_its_line_end_and_must_not_be_empty() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}secret\r\n").unwrap();
    assert_eq!(read_token(file.path()).unwrap(), "secret");
    for bad in ["\n", "hush\nhush"] {
        std::fs::write(&file, bad).unwrap();
        let error = read_token(file.path()).unwrap_err().to_string();
        assert!(error.contains("one token") && !error.contains("hush"), "{error}");
    }
}

#[test]
fn values_that_cannot_work_are_named() {
    for (text, part) in [
        ("node.id = 0", "node.id"),
        ("node.cores = 0", "node.cores"),
        ("node.cores = 'all'", "a number of cores, or a list"),
        ("node.cores = [2, 4]", "CPU 4, but this process may only use [2, 3, 6, 7]"),
        ("node.cores = [2, 2]", "twice"),
        ("node.data_dir = []", "node.data_dir"),
        ("node.data_dir = ''", "node.data_dir"),
        ("node.data_dir = ['a', 'a/']", "twice"),
        ("node.http = '7680'", "such as 127.0.0.1:7680"),
        ("node.advertise = 'host:7680'", "without a port"),
        ("limits.event_bytes = 99999999", "limits.event_bytes"),
        ("network.mtu = 1000", "network.mtu"),
        ("replication.election_ticks = 7", "replication.election_ticks"),
        ("timing.expiry_ms = 1", "timing.expiry_ms"),
        (CLUSTER, "node.id"),
        ("node.id = 1\ncluster.seeds = { 1 = 'a:1' }", "cluster.topology is required"),
        ("node.id = 1\ncluster.topology = 'both'", "cluster.seeds is required"),
        ("node.id = 1\ncluster = { topology = 'both', seeds = { one = 'a:1' } }", "a node id"),
        ("node.id = 1\ncluster = { topology = 'both', seeds = { 1 = 'a' } }", "host:port"),
        ("node.id = 1\ncluster = { topology = 'both', seeds = { 1 = 'a:1', 2 = 'a:1' } }", "twice"),
    ] {
        assert_refused(text, &[part]);
    }
}

#[test]
fn nodes_on_one_machine_take_different_cpus() {
    assert_eq!(accepted("node = { id = 1, cores = 2 }").cpus, [2, 3]);
    assert_eq!(accepted("node = { id = 2, cores = 2 }").cpus, [6, 7]);
    assert_eq!(accepted("node = { id = 1, cores = 5 }").cpus, [2, 3, 6, 7, 2]);
}

#[test]
fn cpu_quota_bounds_the_default_cores_and_leaves_them_unpinned() {
    let under_quota = |text| Config::resolve(File::parse(text).unwrap(), &Flags::default(), &CPUS, 2).unwrap();
    let cores = |config: Config| (config.broker.cores, config.pinned);
    assert_eq!(
        [under_quota(""), under_quota("node.cores = 3"), accepted("")].map(cores),
        [(2, false), (3, true), (4, true)]
    );
}

#[test]
fn node_that_serves_other_hosts_needs_a_durable_disk_unless_told_otherwise() {
    let needs = |text: &str| accepted(text).broker.storage.require_durable;
    let open = format!("node.http = '192.0.2.1:7680'\n{SECURED}");
    let waived = format!("{open}[storage]\nrequire_durable = false");
    assert_eq!([needs(""), needs(&open), needs(&waived)], [Some(false), Some(true), Some(false)]);
}

#[test]
fn a_seed_listens_for_peers_where_the_seeds_say() {
    assert_eq!(accepted(&format!("node.id = 2\n{CLUSTER}")).peer_address, "127.0.0.2:7901".parse().ok());
}

#[test]
fn the_http_port_must_not_be_a_peer_port_and_the_window_follows_the_queue() {
    assert_refused(
        &format!("node.id = 1\nnode.http = '127.0.0.1:7903'\n{CLUSTER}"),
        &["node.http is among the peer ports"],
    );
    let config =
        accepted(&format!("node.id = 1\nnode.http = '127.0.0.1:7904'\nnetwork.peer_queue_bytes = 4000000\n{CLUSTER}"));
    assert_eq!(config.broker.raft.window_bytes, 2_000_000);
}

#[test]
fn outside_loopback_each_listener_needs_tls_and_authentication() {
    for listener in ["http", "quic", "peer"] {
        let text = format!("[node]\nid = 1\n{listener} = '192.0.2.1:1'\n{CLUSTER}");
        assert_refused(
            &text,
            &[&format!("node.{listener} is 192.0.2.1:1"), "TLS", "auth.admin_token_file", "--insecure"],
        );
        assert!(with_flags(&text, &Flags { insecure: true, ..Flags::default() }).is_ok());
        accepted(&format!("{text}{SECURED}peer_ca_file = 'ca'"));
    }
    assert_refused(
        "node.http = '[::]:1'\nauth.admin_token_file = 't'",
        &["needs TLS (tls.certificate_file and tls.key_file)."],
    );
    assert_refused(&format!("[node]\nid = 1\npeer = '192.0.2.1:1'\n{CLUSTER}{SECURED}"), &["tls.peer_ca_file"]);
    assert!(accepted("node = { http = '[::1]:1', quic = '127.9.9.9:1' }").http.local_only);
}

#[test]
fn a_wildcard_address_is_never_advertised() {
    let wildcard = "0.0.0.0:7680".parse().unwrap();
    let node = "[node]\nid = 1\nhttp = '0.0.0.0:7680'\n";
    assert_refused(&format!("{node}{CLUSTER}{SECURED}"), &["node.advertise"]);
    assert_eq!(accepted(&format!("{node}{SECURED}")).advertised(wildcard), "127.0.0.1:7680");
    let named = accepted(&format!("{node}advertise = '2001:db8::1'\n{CLUSTER}{SECURED}"));
    assert_eq!(named.advertised(wildcard), "[2001:db8::1]:7680");
    assert_eq!(named.advertised(named.quic_address), "127.0.0.1:7700");
}

#[test]
fn the_manual_s_example_loads_and_its_keys_exist() {
    let manual = include_str!("../../../../docs/settings.md");
    let example = manual.split_once("```toml").unwrap().1.split_once("```").unwrap().0;
    Config::resolve(File::parse(example).unwrap(), &Flags::default(), &[2, 3, 4, 5], 4).map(drop).unwrap();

    let first_cells = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split(" |").next());
    let keys: Vec<_> =
        first_cells.flat_map(|cell| cell.split('`').step_by(2)).filter(|key| key.contains('.')).collect();
    assert!(keys.contains(&"quic.window_bytes"));
    for key in keys {
        let error = File::parse(&format!("{key} = 1")).err().unwrap_or_default();
        assert!(!error.contains("unknown key"), "{error}");
    }
}

#[test]
fn bound_on_a_node_that_is_cut_off_is_read_from_the_file() {
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "a-token-that-is-long-enough").unwrap();
    let file = |line| format!("[auth]\nadmin_token_file = {:?}\n{line}", token.path());
    assert_eq!(["", "max_stale_ms = 5000"].map(|line| accepted(&file(line)).broker.max_stale_ms), [60_000, 5_000]);
    assert_refused(&file("max_stale_ms = 999"), &["auth.max_stale_ms", "at least 1000"]);
}
