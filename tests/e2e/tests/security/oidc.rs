//! Keys by OpenID Connect discovery, and rules, with tokens in the shapes of Keycloak, Entra and Kubernetes.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::TryStreamExt;
use jsonwebtoken::get_current_timestamp;
use rcgen::SigningKey;
use weirline_client::{Client, ClientOptions};
use weirline_e2e::{event, wait_until};

use super::mock::Mock;
use super::reload::reload;
use super::*;

const DOCUMENT: &str = "/realm/.well-known/openid-configuration";
const KEYS: &str = "/realm/keys";
const WRITE: &str = "grants = [{ topics = 'orders', actions = ['publish'] }]";
const READ: &str = "grants = [{ topics = 'orders', actions = ['consume'] }]";

/// An RSA key, as all three issuers use by default.
pub struct Key(&'static str, rcgen::KeyPair);

impl Key {
    pub fn new(kid: &'static str) -> Key {
        Key(kid, rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap())
    }

    /// Without `alg`, as Entra gives it.
    fn jwk(&self) -> Value {
        let modulus = URL_SAFE_NO_PAD.encode(&self.1.public_key_raw()[9..][..256]);
        json!({"kty": "RSA", "use": "sig", "kid": self.0, "x5t": self.0, "n": modulus, "e": "AQAB"})
    }
}

pub struct Issuer {
    mock: Mock,
    url: String,
    pub key: Key,
}

impl Issuer {
    pub fn start(scheme: &str) -> Issuer {
        let mock = Mock::start(scheme);
        let issuer = Issuer { url: format!("{}/realm", mock.url), mock, key: Key::new("first") };
        issuer.describe(&issuer.url, &format!("{}{KEYS}", issuer.mock.url));
        issuer.publish(&[&issuer.key]);
        issuer
    }

    fn describe(&self, issuer: &str, keys: &str) {
        self.mock.set(DOCUMENT, "200 OK", json!({"issuer": issuer, "jwks_uri": keys, "scopes_supported": ["openid"]}));
    }

    fn publish(&self, keys: &[&Key]) {
        // Keycloak lists its key for encryption too.
        let other = json!({"kty": "RSA", "use": "enc", "alg": "RSA-OAEP", "kid": "other", "n": "AQAB", "e": "AQAB"});
        let keys: Vec<_> = keys.iter().map(|key| key.jwk()).chain([other]).collect();
        self.mock.set(KEYS, "200 OK", json!({"keys": keys}));
    }

    /// `claims`, with an issuer, an audience, a subject and an expiry unless they have their own.
    pub fn sign(&self, key: &Key, claims: Value) -> String {
        let mut all = json!({"iss": self.url, "aud": "weirline", "sub": "shop", "exp": get_current_timestamp() + 3600});
        all.as_object_mut().unwrap().extend(claims.as_object().unwrap().clone());
        let parts = [json!({"alg": "RS256", "typ": "JWT", "kid": key.0}), all];
        let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(key.1.sign(signed.as_bytes()).unwrap()))
    }

    fn bearer(&self, node: &Node, claims: Value) -> Http {
        node.with_token(&self.sign(&self.key, claims))
    }

    /// The lines of its table, and then a rule for each of `rules`, in the tenant `acme` unless it names one.
    pub fn table(&self, more: &str, rules: &[(&str, &str)]) -> String {
        let table = format!("[[auth.jwt]]\nissuer = '{}'\naudience = 'weirline'\n{more}\n", self.url);
        rules.iter().fold(table, |table, (condition, gift)| table + &rule(condition, gift))
    }
}

fn rule(condition: &str, gift: &str) -> String {
    let tenant = if gift.contains("tenant") { "" } else { "tenant = 'acme'" };
    format!("[[auth.jwt.rules]]\n{condition}\n{gift}\n{tenant}\n")
}

pub fn start_with(tables: &str) -> (Node, Http) {
    let (node, admin) = start(Node::builder().settings(tables));
    subscribe(&tenant(&admin, "acme", json!({})));
    (node, admin)
}

/// The statuses of a publish and of a pull.
fn rights(bearer: &Http) -> [u16; 2] {
    let pull = bearer.post(&format!("{SUBSCRIPTION}/pull"), json!({}));
    [bearer.try_publish("orders", &[event(1, "k")]).unwrap().status, pull.status]
}

#[test]
fn keycloaks_realm_roles_client_roles_groups_and_scopes_add_up_and_its_users_own_claims_give_nothing() {
    let issuer = Issuer::start("http");
    let rules = [("role = 'writer'", WRITE), ("group = '/shop/billing'\nscope = 'events'", READ)];
    let (node, _) = start_with(&issuer.table("", &rules));
    let user = |mut claims: Value| {
        (claims["aud"], claims["typ"], claims["azp"]) =
            (json!(["weirline", "account"]), json!("Bearer"), json!("shop"));
        issuer.bearer(&node, claims)
    };
    let realm_role = json!({"roles": ["offline_access", "writer"]});
    assert_eq!(rights(&user(json!({"realm_access": realm_role}))), [200, 403]);
    assert_eq!(rights(&user(json!({"resource_access": {"weirline": realm_role}}))), [200, 403]);
    assert_eq!(rights(&user(json!({"groups": ["/shop/billing"], "scope": "profile events email"}))), [403, 200]);
    let both = user(json!({"realm_access": realm_role, "groups": ["/shop/billing"], "scope": "events"}));
    assert_eq!(rights(&both), [200, 200]);
    let seen = both.get("/v1/whoami").expect(200);
    assert_eq!([&seen["tenant"], &seen["principal"]], ["acme", "jwt:shop"]);

    for unmatched in [
        json!({"resource_access": {"another-client": realm_role}}),
        json!({"realm_access": {"roles": ["writers"]}, "groups": ["writer"]}),
        json!({"groups": ["/shop/billing"], "scope": "events.read"}),
        json!({"groups": ["/shop"], "scope": "events"}),
        json!({"tenant": "acme", "grants": [everything()]}),
    ] {
        assert_refused(&user(unmatched).get(TOPIC), 401, "no rule of auth.jwt.rules matches");
    }
    let boastful = user(json!({"realm_access": realm_role, "tenant": "default", "grants": [everything()]}));
    assert_eq!(rights(&boastful), [200, 403]);
}

#[test]
fn entras_app_roles_groups_and_scopes_choose_the_tenant() {
    let issuer = Issuer::start("http");
    let group = "0b1c5f0e-6d55-4b9f-9a55-3c1f6d7e8a90";
    let (in_group, elsewhere) = (format!("group = '{group}'"), format!("tenant = 'default'\n{READ}"));
    let rules = [
        ("role = 'Orders.Publish'\nclaims = { tid = 'our-directory' }", WRITE),
        ("scope = 'Orders.Read'", READ),
        (&in_group, &elsewhere),
    ];
    let (node, _) = start_with(&issuer.table("", &rules));
    let caller = |mut claims: Value| {
        (claims["ver"], claims["nbf"]) = (json!("2.0"), json!(get_current_timestamp()));
        issuer.bearer(&node, claims)
    };
    assert_eq!(rights(&caller(json!({"tid": "our-directory", "roles": ["Orders.Publish"]}))), [200, 403]);
    assert_eq!(rights(&caller(json!({"tid": "another", "roles": ["Orders.Publish"]}))), [401, 401]);
    assert_eq!(rights(&caller(json!({"scp": "User.Read Orders.Read"}))), [403, 200]);
    assert_eq!(caller(json!({"groups": [group]})).get("/v1/whoami").expect(200)["tenant"], "default");

    let in_both = caller(json!({"groups": [group], "scp": "Orders.Read"}));
    assert_refused(&in_both.get("/v1/whoami"), 401, r#"several tenants, ["acme", "default"]"#);
    let within = |tenant| in_both.send("GET", "/v1/whoami", &[("weirline-tenant", tenant)], b"");
    assert_eq!([&within("acme").expect(200)["tenant"], &within("default").expect(200)["tenant"]], ["acme", "default"]);
    within("another").expect(401);
    assert_refused(&caller(json!({"_claim_names": {"groups": "src1"}})).get(TOPIC), 401, "left its groups out");
    let for_another = caller(json!({"aud": "https://graph.example", "scp": "Orders.Read"}));
    assert_refused(&for_another.get(TOPIC), 401, "audience");
}

#[test]
fn kubernetes_service_accounts_work_beside_another_issuer_that_cannot_speak_for_them() {
    run(async {
        let (cluster, people, files) = (Issuer::start("https"), Issuer::start("http"), tempfile::tempdir().unwrap());
        let (ca_file, token_file) = (files.path().join("ca.crt"), files.path().join("token"));
        std::fs::write(&ca_file, &cluster.mock.authority).unwrap();
        std::fs::write(&token_file, "the-nodes-own-token\n").unwrap();
        let by_namespace = format!("# The tenant is the namespace.\n{READ}");
        let rules = [
            ("service_account = 'shop/checkout'", WRITE),
            ("service_account = '*/reader'", &by_namespace),
            ("service_account = 'monitoring/*'", "monitor = true"),
        ];
        let more = format!(
            "name = 'k8s'\nca_file = {ca_file:?}\ntoken_file = {token_file:?}\ntenant_claim = '/kubernetes.io/namespace'"
        );
        let tables = cluster.table(&more, &rules) + &people.table("name = 'people'", &[("role = 'reader'", READ)]);
        let (node, _) = start_with(&tables);
        let pod = |namespace: &str, name: &str| {
            json!({
                "aud": ["weirline"], "sub": format!("system:serviceaccount:{namespace}:{name}"),
                "kubernetes.io": {"namespace": namespace, "pod": {"name": "a-pod"}, "serviceaccount": {"name": name}},
            })
        };
        let checkout = cluster.bearer(&node, pod("shop", "checkout"));
        assert_eq!(rights(&checkout), [200, 403]);
        assert_eq!(checkout.get("/v1/whoami").expect(200)["principal"], "jwt:k8s:system:serviceaccount:shop:checkout");
        routed(&node, &cluster.sign(&cluster.key, pod("shop", "checkout"))).await;
        assert_eq!(rights(&cluster.bearer(&node, pod("acme", "reader"))), [403, 200]);
        assert_refused(&cluster.bearer(&node, pod("nowhere", "reader")).get(TOPIC), 401, "no tenant \"nowhere\"");
        assert_eq!(rights(&cluster.bearer(&node, pod("shop", "default"))), [401, 401]);
        let prometheus = cluster.bearer(&node, pod("monitoring", "prometheus"));
        assert_eq!([prometheus.get("/metrics").status, checkout.get("/metrics").status], [200, 403]);
        assert!(cluster.mock.requests(KEYS)[0].contains("authorization: Bearer the-nodes-own-token\r\n"));

        assert_eq!(rights(&people.bearer(&node, json!({"roles": ["reader"]}))), [403, 200]);
        assert_refused(&people.bearer(&node, pod("shop", "checkout")).get(TOPIC), 401, "no rule");
        assert_refused(&node.with_token(&cluster.sign(&people.key, pod("shop", "checkout"))).get(TOPIC), 401, "no key");
    });
}

#[test]
fn new_key_works_at_its_first_use_a_withdrawn_one_ends_its_streams_and_strangers_share_their_fetches() {
    run(async {
        let issuer = Issuer::start("http");
        let (node, _) = start_with(&issuer.table("refresh_ms = 3600000", &[("role = 'reader'", READ)]));
        let (second, unlisted) = (Key::new("second"), Key::new("unlisted"));
        let [old, new, forged] =
            [&issuer.key, &second, &unlisted].map(|key| issuer.sign(key, json!({"roles": "reader"})));
        node.with_token(&old).get(TOPIC).expect(200);
        let rotate = || {
            issuer.publish(&[&second]);
            node.with_token(&new).get(TOPIC).expect(200);
        };
        tokens::assert_streams_end(&node, &old, "revoked", rotate).await;

        let (fetches, authorization) = (issuer.mock.requests(KEYS).len(), format!("authorization: Bearer {forged}"));
        let mut strangers: Vec<_> = (0..40).map(|_| tcp::Raw::connect(&node)).collect();
        strangers.iter_mut().for_each(|stranger| _ = stranger.head("GET", TOPIC, &[&authorization]));
        strangers.iter_mut().for_each(|stranger| assert_refused(&stranger.response(), 401, "no key of its issuer"));
        assert!(issuer.mock.requests(KEYS).len() - fetches < 10);
    });
}

#[test]
fn issuer_that_is_down_costs_no_known_key_and_one_that_cannot_be_believed_gives_none() {
    let (issuer, elsewhere) = (Issuer::start("http"), Issuer::start("http"));
    issuer.mock.set(DOCUMENT, "503 Service Unavailable", "");
    let (mut node, admin) = start_with(&issuer.table("refresh_ms = 1000", &[("role = 'reader'", READ)]));
    let reader = issuer.bearer(&node, json!({"roles": ["reader"]}));
    assert_refused(&reader.get(TOPIC), 503, "cannot fetch");
    node.process().wait_for_log("answered 503");

    elsewhere.publish(&[&issuer.key]);
    issuer.describe(&elsewhere.url, &format!("{}{KEYS}", elsewhere.mock.url));
    reader.get(TOPIC).expect(503);
    issuer.mock.set(DOCUMENT, format!("302 Found\r\nlocation: {}{DOCUMENT}", elsewhere.mock.url), "");
    reader.get(TOPIC).expect(503);
    assert_eq!([elsewhere.mock.requests(DOCUMENT), elsewhere.mock.requests(KEYS)].concat(), [""; 0]);
    wait_until("the alert's count", || metric(&admin, "weirline_reload_failures_total") > Some(0));

    issuer.describe(&issuer.url, &format!("{}{KEYS}", issuer.mock.url));
    reader.get(TOPIC).expect(200);
    issuer.mock.set(KEYS, "200 OK", "<html>maintenance</html>");
    node.with_token(&issuer.sign(&elsewhere.key, json!({}))).get(TOPIC).expect(503);
    reader.get(TOPIC).expect(200);

    // Nobody asks for this fetch.
    issuer.mock.set(KEYS, "200 OK", json!({"keys": []}));
    wait_until("the key to be withdrawn", || reader.get(TOPIC).status == 401);
}

#[test]
fn issuer_over_https_needs_an_authority_of_the_systems_store_and_may_not_send_us_to_plain_http() {
    let (issuer, plain) = (Issuer::start("https"), Issuer::start("http"));
    let (mut node, _) = start_with(&issuer.table("", &[("role = 'reader'", READ)]));
    let reader = issuer.bearer(&node, json!({"roles": ["reader"]}));
    reader.get(TOPIC).expect(503);
    assert_eq!(issuer.mock.requests(DOCUMENT), [""; 0]);

    issuer.describe(&issuer.url, &format!("{}{KEYS}", plain.mock.url));
    node.launch_as(trust::with_store(node.serve_command(), &node, &issuer.mock.authority));
    node.process().wait_for_log("a jwks_uri that is no https URL");
    issuer.describe(&issuer.url, &format!("{}{KEYS}", issuer.mock.url));
    node.wait_ready();
    reader.get(TOPIC).expect(200);
}

#[test]
fn reload_applies_rules_and_ends_only_the_streams_that_rested_on_one_that_is_gone() {
    run(async {
        let issuer = Issuer::start("http");
        // The keys come from an address of their own, as with an issuer whose public name the node cannot reach.
        issuer.mock.set(DOCUMENT, "404 Not Found", "");
        let keys_url = format!("keys_url = '{}{KEYS}'", issuer.mock.url);
        let (mut node, _) =
            start_with(&issuer.table(&keys_url, &[("role = 'leaving'", READ), ("role = 'staying'", WRITE)]));
        let [leaving, staying, joining] =
            ["leaving", "staying", "joining"].map(|role| issuer.sign(&issuer.key, json!({"roles": [role]})));
        node.with_token(&joining).get(TOPIC).expect(401);
        let (mut kept, _) = routed(&node, &staying).await;

        issuer.mock.set(KEYS, "503 Service Unavailable", "");
        let swapped = |text: String| text.replace("leaving", "joining");
        let (file, process) = (node.scratch().join("node.toml"), node.process().id());
        let change = || {
            std::fs::write(&file, swapped(std::fs::read_to_string(&file).unwrap())).unwrap();
            reload(process);
        };
        tokens::assert_streams_end(&node, &leaving, "revoked", change).await;
        node.with_token(&joining).get(TOPIC).expect(200);
        assert!(matches!(kept.ask(&lookup(false)).await, ServerFrame::Route { .. }));
    });
}

#[test]
fn producer_and_consumer_go_on_with_the_token_that_replaces_theirs_and_fail_without_one() {
    run(async {
        let issuer = Issuer::start("http");
        let rules = [("role = 'pod'", WRITE), ("role = 'pod'", READ)];
        let (node, _) = start_with(&issuer.table("refresh_ms = 1000", &rules));
        let (file, second) = (node.scratch().join("token"), Key::new("second"));
        let renew = |key| std::fs::write(&file, issuer.sign(key, json!({"roles": ["pod"]})) + "\n").unwrap();
        renew(&issuer.key);
        let options = ClientOptions { token_file: Some(file.clone()), ..ClientOptions::new(node.url()) };
        let client = Client::connect(options).await.unwrap();
        let producer = client.producer("orders", Default::default()).await.unwrap();
        let mut consumer = client.consumer("orders", "billing", Default::default()).await.unwrap();
        let publish = async |id: &str| {
            let event = weirline_record::EventBuilder::new(id, "/s", "t").build(&Limits::default()).unwrap();
            producer.send_raw(event.view()).await?.await
        };
        let mut pass_one = async |id| {
            publish(id).await.unwrap();
            let delivery = consumer.try_next().await.unwrap().unwrap();
            assert_eq!(delivery.raw().id(), id);
            consumer.ack(delivery.id()).await.unwrap();
        };
        let end_all_but = |keys: &[&Key]| {
            let ending = node.with_token(std::fs::read_to_string(&file).unwrap().trim());
            renew(&second);
            issuer.mock.set(KEYS, "200 OK", json!({"keys": keys.iter().map(|key| key.jwk()).collect::<Vec<_>>()}));
            wait_until("the token to end", || ending.get(TOPIC).status == 401);
        };
        pass_one("before").await;
        end_all_but(&[&second]);
        pass_one("after").await;
        let whoami = node.cli(&["token", "whoami", "--token-file", file.to_str().unwrap()], b"");
        assert!(whoami.success().contains("jwt:shop"));

        end_all_but(&[]);
        let unauthenticated = Some(weirline_wire::Code::Unauthenticated);
        assert_eq!(publish("refused").await.unwrap_err().cause().code(), unauthenticated);
        assert_eq!(consumer.try_next().await.err().unwrap().code(), unauthenticated);
    });
}

#[test]
fn issuer_settings_that_cannot_work_stop_the_start_and_are_named() {
    let table = "[[auth.jwt]]\nissuer = 'https://127.0.0.1:1'\naudience = 'weirline'\n";
    let with_rule = |condition, gift| table.to_owned() + &rule(condition, gift);
    for (tables, cause) in [
        (table.replace("https://127.0.0.1:1", "kubernetes/serviceaccount"), "auth.jwt.issuer must be an https URL"),
        (table.replace("audience", "audiance"), "did you mean `audience`?"),
        (format!("{table}{}", table.replace(":1", ":2")), "needs a name"),
        (format!("{table}keys_file = 'a'\nkeys_url = 'b'"), "keys_file cannot go with"),
        (format!("{table}token_file = 'absent'"), "auth.jwt.token_file"),
        (with_rule("", READ), "auth.jwt.rules[0]: it needs a role"),
        (with_rule("roles = ['a']", READ), "did you mean `role`?"),
        (with_rule("role = 'a'", ""), "it gives nothing"),
        (with_rule("service_account = 'shop-*/a'", READ), "namespace/name"),
        (with_rule("role = 'a'", "grants = [{ topics = 'a b', actions = ['publish'] }]"), "rules[0]: grants[0]"),
    ] {
        let mut node = Node::builder().settings(&tables).build();
        let directory = node.scratch().to_owned();
        node.reconfigure(|builder| with_auth(builder, &directory));
        weirline_e2e::run(node.serve_command(), b"").assert_fails(1, &[cause]);
    }
}
