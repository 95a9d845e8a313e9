//! JWTs against a key set that changes while the node runs.

use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use weirline_e2e::{event, wait_until};

use super::*;

struct Signer(&'static str, rcgen::KeyPair);

impl Signer {
    fn new(kid: &'static str) -> Signer {
        Signer(kid, rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
    }

    fn jwk(&self) -> Value {
        let (x, y) = self.1.public_key_raw()[1..].split_at(32);
        json!({"kty": "EC", "crv": "P-256", "kid": self.0, "x": URL_SAFE_NO_PAD.encode(x), "y": URL_SAFE_NO_PAD.encode(y)})
    }

    fn sign(&self, claims: &Value) -> String {
        let header = Header { kid: Some(self.0.into()), ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(&header, claims, &EncodingKey::from_ec_der(&self.1.serialize_der())).unwrap()
    }
}

fn claims() -> Value {
    json!({
        "iss": "https://issuer.test", "aud": ["other", "weirline"], "sub": "shop", "exp": get_current_timestamp() + 3600,
        "tenant": "acme", "grants": [grant("orders", &["publish", "consume"])],
    })
}

/// A node that trusts `signer`, whose tenant `acme` has a subscription; and the file of its keys.
fn start_trusting(signer: &Signer) -> (Node, Http, PathBuf) {
    let mut node = Node::builder().build();
    let (directory, keys) = (node.scratch().to_owned(), node.scratch().join("keys.json"));
    std::fs::write(&keys, format!("\u{feff}{}\r\n", json!({"keys": [signer.jwk()]}))).unwrap();
    let table = format!("[auth.jwt]\nkeys_file = {keys:?}\nissuer = 'https://issuer.test'\naudience = 'weirline'");
    node.reconfigure(|builder| with_auth(builder, &directory).settings(&table));
    node.restart();
    let admin = node.with_token(ADMIN);
    subscribe(&tenant(&admin, "acme", json!({})));
    (node, admin, keys)
}

#[test]
fn jwt_grant_can_name_subscriptions() {
    let signer = Signer::new("one");
    let (node, ..) = start_trusting(&signer);
    let mut claims = claims();
    claims["grants"] = json!([{"topics": "orders", "subscriptions": "eu-*", "actions": ["subscribe", "consume"]}]);
    let team = node.with_token(&signer.sign(&claims));
    team.put(&format!("{TOPIC}/subscriptions/eu-billing"), json!({})).expect(201);
    team.post(&format!("{TOPIC}/subscriptions/eu-billing/pull"), json!({})).expect(200);
    team.post(&format!("{SUBSCRIPTION}/pull"), json!({})).expect(403);
}

#[test]
fn jwt_is_admitted_only_with_the_right_key_issuer_audience_time_and_tenant() {
    let signer = Signer::new("one");
    let (node, ..) = start_trusting(&signer);
    let good = node.with_token(&signer.sign(&claims()));
    assert_eq!(good.get("/v1/whoami").expect(200)["principal"], "jwt:shop");
    good.publish("orders", &[event(1, "k")]);
    assert_eq!([good.delete(TOPIC).status, good.get("/v1/tenants").status], [403, 403]);

    let with = |claim: &str, value: Value| {
        let mut claims = claims();
        claims[claim] = value;
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        signer.sign(&claims)
    };
    let (now, encode) = (get_current_timestamp(), |part: Value| URL_SAFE_NO_PAD.encode(part.to_string()));
    let public_key_as_secret = EncodingKey::from_secret(signer.1.public_key_raw()).unwrap();
    let signed = signer.sign(&claims());
    let (head, signature) = (signed.split('.').next().unwrap(), signed.rsplit('.').next().unwrap());
    let mut raised = claims();
    raised["grants"] = json!([everything()]);
    for (token, cause) in [
        (Signer::new("one").sign(&claims()), "no key"),
        (format!("{head}.{}.{signature}", encode(raised)), "no key"),
        (format!("{}.{}.", encode(json!({"alg": "none"})), encode(claims())), "unsigned"),
        (jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims(), &public_key_as_secret).unwrap(), "no key"),
        (with("iss", json!("https://another.test")), "issuer"),
        (with("iss", Value::Null), r#""iss""#),
        (with("aud", json!("another")), "audience"),
        (with("aud", Value::Null), r#""aud""#),
        (with("exp", json!(now - 3600)), "expired"),
        (with("exp", Value::Null), r#""exp""#),
        (with("nbf", json!(now + 3600)), "nbf"),
        (with("sub", Value::Null), r#""sub""#),
        (with("tenant", json!("absent")), "no tenant"),
        (with("tenant", Value::Null), r#""tenant""#),
        (with("grants", json!("all")), "not a list of grants"),
    ] {
        assert_refused(&node.with_token(&token).get(TOPIC), 401, cause);
    }
    node.with_token(&with("grants", Value::Null)).get(TOPIC).expect(403);
}

#[test]
fn key_set_reloads_and_a_removed_key_ends_its_streams() {
    run(async {
        let (old, new) = (Signer::new("same"), Signer::new("same"));
        let (node, admin, keys) = start_trusting(&old);
        let (old_token, new_token) = (old.sign(&claims()), new.sign(&claims()));
        for (failures, bad) in (1..).zip([r#"{"keys": ["#, r#"{"keys": [{"kty": "oct", "k": "c2hhcmVkLXNlY3JldA"}]}"#])
        {
            std::fs::write(&keys, bad).unwrap();
            wait_until("the failure", || metric(&admin, "weirline_reload_failures_total") >= Some(failures));
            node.with_token(&old_token).get(TOPIC).expect(200);
        }
        assert!(!node.log().contains("c2hhcmVk"));
        let replace = || std::fs::write(&keys, json!({"keys": [new.jwk()]}).to_string()).unwrap();
        tokens::assert_streams_end(&node, &old_token, "revoked", replace).await;
        node.with_token(&new_token).get(TOPIC).expect(200);
    });
}

#[test]
fn restore_that_gives_a_tenants_id_to_another_ends_the_connections_of_the_first() {
    run(async {
        let (signer, (source, source_admin)) = (Signer::new("one"), start(Node::builder()));
        subscribe(&tenant(&source_admin, "restored", json!({})));
        let file = source.scratch().join("backup").to_str().unwrap().to_owned();
        source.cli(&["backup", &file, "--token", ADMIN], b"").success();

        let (node, admin, _) = start_trusting(&signer);
        issue(&admin, "acme", json!({"grants": [everything()]})).delete(TOPIC).expect(204);
        let open = greeted(&node, &signer.sign(&claims())).await;
        node.cli(&["restore", &file, "--token", ADMIN], b"").success();
        let closed = quic::assert_closed(&open.connection, weirline_wire::Code::Unauthenticated);
        tokio::time::timeout(DEADLINE, closed).await.expect("the connection should end");
    });
}
