//! `weirline cert`, TLS with its files, client certificates, and reloading.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use weirline_client::Identity;
use weirline_e2e::{Finished, event, wait_until, weirline};

use super::*;

pub(super) struct Certificates(tempfile::TempDir);

impl Certificates {
    pub(super) fn new() -> Certificates {
        Certificates(tempfile::tempdir().unwrap())
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(super) fn text(&self, name: &str) -> String {
        fs::read_to_string(self.file(name)).unwrap()
    }

    fn try_make(&self, line: &str) -> Finished {
        let mut command = weirline(&["cert", "--json", "--dir"]);
        command.arg(self.0.path()).args(line.split(' '));
        weirline_e2e::run(command, b"")
    }

    /// Gives the files that it wrote.
    fn make(&self, line: &str) -> Vec<String> {
        let answer: Value = serde_json::from_str(&self.try_make(line).success()).unwrap();
        let relative = |path: &Value| path.as_str().unwrap()[self.0.path().as_os_str().len() + 1..].to_owned();
        answer["written"].as_array().unwrap().iter().map(relative).collect()
    }

    fn make_for(&self, node: &Node, more: &str) {
        self.make(&format!("--node {}={} --client shop{more}", node.id(), node.http_address().ip()));
    }

    /// Issues the node's certificate, and starts it without waiting.
    pub(super) fn launch(&self, node: &mut Node) {
        self.make_for(node, "");
        let own = |end| self.file(&format!("nodes/{}.{end}", node.id()));
        let (certificate, key, peers, clients) =
            (own("pem"), own("key"), self.file("ca.pem"), self.file("client-ca.pem"));
        let table = format!(
            "[tls]\ncertificate_file = {certificate:?}\nkey_file = {key:?}\npeer_ca_file = {peers:?}\nclient_ca_file = {clients:?}"
        );
        node.reconfigure(|builder| with_auth(builder, self.0.path()).settings(&table));
        node.launch();
    }

    fn client(&self, node: &Node, identity: Option<Identity>) -> Http {
        let roots = RootCerts::new_with_certs(&[Certificate::from_pem(self.text("ca.pem").as_bytes()).unwrap()]);
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(roots);
        Http::with_tls(
            format!("https://{}", node.http_address()),
            tls.client_cert(identity.map(|it| it.for_https())).build(),
        )
    }

    pub(super) fn admin_when_ready(&self, node: &Node) -> Http {
        let http = self.client(node, None);
        wait_until("the node", || http.is_ready());
        http.with_token(ADMIN)
    }

    fn identity(&self, stem: &str) -> Option<Identity> {
        Some(Identity::from_files(&self.file(&format!("{stem}.pem")), &self.file(&format!("{stem}.key"))).unwrap())
    }
}

/// The certificate that the node shows in a QUIC handshake.
async fn shown(node: &Node) -> CertificateDer<'static> {
    let chain = quic::Raw::handshake(node).await.unwrap().peer_identity().unwrap();
    chain.downcast::<Vec<CertificateDer<'static>>>().unwrap().remove(0)
}

#[test]
fn certificate_command_changes_only_what_needs_changing() {
    let made = Certificates::new();
    assert_eq!(made.make("--node a=a.test,::1"), ["ca.key", "ca.pem", "nodes/a.key", "nodes/a.pem"]);
    assert_eq!(made.make("--node a=0:0::1,A.test --node b.test"), ["nodes/b.test.key", "nodes/b.test.pem"]);
    assert_eq!(made.make("--node a=a.test"), ["nodes/a.pem"]);
    assert_eq!(made.make("--node a=a.test --renew"), ["nodes/a.pem"]);
    assert_eq!(made.make("--client c"), ["client-ca.key", "client-ca.pem", "clients/c.key", "clients/c.pem"]);
    for key in ["ca.key", "client-ca.key", "nodes/a.key", "clients/c.key"] {
        assert_eq!(fs::metadata(made.file(key)).unwrap().permissions().mode() & 0o077, 0, "{key}");
    }
    made.try_make("--node a=a.test:7680").assert_fails(2, &["without a port"]);
    made.try_make("--client ../c").assert_fails(2, &["a name has"]);
    fs::remove_file(made.file("ca.key")).unwrap();
    made.try_make("--node a=a.test").assert_fails(1, &["ca.key, is not beside it"]);
    fs::remove_file(made.file("ca.pem")).unwrap();
    assert_eq!(made.make("--node a=a.test"), ["ca.key", "ca.pem", "nodes/a.pem"]);
}

#[test]
fn client_certificate_has_the_grants_of_the_token_that_stands_for_it() {
    let (made, foreign, mut node) = (Certificates::new(), Certificates::new(), Node::builder().build());
    made.launch(&mut node);
    foreign.make("--client shop");
    let (admin, shop) = (made.admin_when_ready(&node), made.client(&node, made.identity("clients/shop")));
    let acme = tenant(&admin, "acme", json!({}));
    subscribe(&acme);
    assert_refused(&shop.get(TOPIC), 401, "no token stands for");
    let request = json!({"certificate": "shop", "grants": [grant("orders", &["publish"])]});
    let token = admin.post("/v1/tenants/acme/tokens", request.clone()).expect(200);
    assert_eq!(token.get("token"), None);
    assert_refused(&admin.post("/v1/tenants/default/tokens", request), 409, "already stands");

    shop.publish("orders", &[event("http", "k")]);
    shop.delete(TOPIC).expect(403);
    shop.send("GET", TOPIC, &[("origin", "https://page.test")], b"").expect(401);
    let mut publish = weirline(&["publish", "orders", "--server", &format!("https://{}", node.http_address())]);
    for (flag, file) in
        [("--ca", "ca.pem"), ("--client-cert", "clients/shop.pem"), ("--client-key", "clients/shop.key")]
    {
        publish.arg(flag).arg(made.file(file));
    }
    weirline_e2e::run(publish, event("quic", "k").to_string().as_bytes()).success();
    assert_eq!(acme.consume("orders", "billing", 2)[1]["event"]["id"], "quic");
    for identity in [foreign.identity("clients/shop"), made.identity("nodes/1")] {
        assert!(made.client(&node, identity).try_send("GET", TOPIC, &[], b"").is_err());
    }

    let newcomer = made.client(&node, foreign.identity("clients/shop"));
    fs::write(made.file("client-ca.pem"), foreign.text("client-ca.pem")).unwrap();
    wait_until("the new authority", || newcomer.try_send("GET", TOPIC, &[], b"").is_ok_and(|it| it.status == 200));
    assert!(shop.try_send("GET", TOPIC, &[], b"").is_err());
    admin.delete(&format!("/v1/tenants/acme/tokens/{}", token["id"].as_str().unwrap())).expect(204);
    newcomer.get(TOPIC).expect(401);

    node.kill();
    fs::write(made.file("client-ca.pem"), made.text("ca.pem")).unwrap();
    weirline_e2e::run(node.serve_command(), b"").assert_fails(1, &["a client could pass for a node"]);
}

#[test]
fn renewed_certificate_is_used_without_a_restart_and_a_bad_one_is_not() {
    run(async {
        let (made, foreign, mut cluster) = (Certificates::new(), Certificates::new(), Node::builder().build_cluster(2));
        (1..=2).for_each(|id| made.launch(&mut cluster[id]));
        let admin = made.admin_when_ready(&cluster[1]);
        let expiry = || metric(&admin, r#"weirline_certificate_expiry_timestamp_seconds{certificate="node"}"#).unwrap();
        let pin = || admin.get("/v1/cluster").expect(200)["nodes"][0]["certificate_sha256"].clone();
        let (file, first_expiry, first_pin) = (made.file("nodes/1.pem"), expiry(), pin());
        let (good, first, mut open) =
            (made.text("nodes/1.pem"), shown(&cluster[1]).await, greeted(&cluster[1], ADMIN).await);

        let host = cluster[1].http_address().ip().to_string();
        let key = rcgen::KeyPair::from_pem(&made.text("nodes/1.key")).unwrap();
        let mut expired = rcgen::CertificateParams::new([host.clone()]).unwrap();
        let self_signed = expired.self_signed(&key).unwrap().pem();
        expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
        let authority = rcgen::KeyPair::from_pem(&made.text("ca.key")).unwrap();
        let authority = rcgen::Issuer::from_ca_cert_pem(&made.text("ca.pem"), authority).unwrap();
        let misnamed = rcgen::CertificateParams::new(["elsewhere.test".to_owned()]).unwrap();
        foreign.make_for(&cluster[1], "");
        for (bad, cause) in [
            (good[..200].to_owned(), "holds no certificate"),
            (foreign.text("nodes/1.pem"), "does not go with"),
            (expired.signed_by(&key, &authority).unwrap().pem(), "valid only from"),
            (misnamed.signed_by(&key, &authority).unwrap().pem(), "does not name"),
            (self_signed, "other nodes would refuse"),
        ] {
            fs::write(&file, bad).unwrap();
            cluster[1].process().wait_for_log(cause);
            assert_eq!(shown(&cluster[1]).await, first, "{cause}");
        }
        wait_until("the failures", || metric(&admin, "weirline_reload_failures_total") >= Some(5));

        made.make_for(&cluster[1], " --days 700");
        wait_until("the new certificate", || expiry() > first_expiry + 300 * 86_400 && pin() != first_pin);
        assert_eq!(shown(&cluster[1]).await, CertificateDer::from_pem_file(&file).unwrap());
        // The other node must take the new certificate to come back, and the old connection is still served.
        cluster[2].launch();
        made.admin_when_ready(&cluster[2]).put(TOPIC, json!({"partitions": 1})).expect(201);
        assert!(matches!(open.ask(&lookup(false)).await, ServerFrame::Route { .. }));
    });
}

#[test]
fn sdk_and_command_line_need_no_ca_file_if_the_systems_store_has_the_authority() {
    let (made, mut node) = (Certificates::new(), Node::builder().build());
    made.launch(&mut node);
    subscribe(&made.admin_when_ready(&node));
    let server = format!("https://{}", node.http_address());
    for arguments in [["publish", "orders"], ["topic", "list"]] {
        let trusting = |authorities: &str| {
            let mut command = trust::with_store(weirline(&arguments), &node, authorities);
            command.args(["--server", &server, "--token", ADMIN]);
            weirline_e2e::run(command, event(1, "k").to_string().as_bytes())
        };
        trusting(&made.text("ca.pem")).success();
        trusting(&made.text("client-ca.pem")).assert_fails(1, &["invalid peer certificate"]);
        trusting("").assert_fails(1, &["No CA certificates"]);
    }
}

#[test]
fn reload_takes_a_certificate_from_another_path_but_drops_no_authority() {
    run(async {
        let (made, mut node) = (Certificates::new(), Node::builder().build());
        made.launch(&mut node);
        made.admin_when_ready(&node);
        made.make(&format!("--node moved={}", node.http_address().ip()));
        let (file, first) = (node.scratch().join("node.toml"), shown(&node).await);
        let moved = fs::read_to_string(&file).unwrap().replace("nodes/1.", "nodes/moved.");
        fs::write(&file, moved.replace("client_ca_file", "# ")).unwrap();
        node.process().signal(libc::SIGHUP);
        node.process().wait_for_log(r#"need a restart keys="tls.certificate_file, tls.client_ca_file, tls.key_file""#);
        assert_eq!(shown(&node).await, first);

        fs::write(&file, moved).unwrap();
        node.process().signal(libc::SIGHUP);
        node.process().wait_for_log("reloaded the settings\n");
        assert_eq!(shown(&node).await, CertificateDer::from_pem_file(made.file("nodes/moved.pem")).unwrap());
    });
}

#[test]
fn resumed_quic_session_carries_no_early_data() {
    run(async {
        let (node, _admin) = start(Node::builder());
        let (endpoint, config) = (quinn::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap(), quic::Raw::config());
        let connect = || endpoint.connect_with(config.clone(), node.quic_address(), "node").unwrap();
        let mut first = quic::Raw::open(&connect().await.unwrap()).await;
        // The session tickets come before these answers.
        first.ask(&hello(ADMIN)).await;
        first.ask(&lookup(false)).await;
        assert!(connect().into_0rtt().is_err());
    });
}
