//! The admin token within a tenant.

use weirline_e2e::event;

use super::audit::records;
use super::*;

fn within(http: &Http, tenant: &str, method: &str, path: &str) -> Response {
    http.send(method, path, &[("weirline-tenant", tenant)], b"")
}

#[test]
fn admin_token_acts_in_a_named_tenant_and_its_reads_and_changes_are_audited() {
    let (_node, admin) = start(Node::builder().cores(1));
    let (acme, other) = (tenant(&admin, "acme", json!({})), tenant(&admin, "other", json!({})));
    subscribe(&acme);
    admin.get(TOPIC).expect(404);
    for _ in 0..3 {
        within(&admin, "acme", "GET", TOPIC).expect(200);
    }
    within(&admin, "acme", "DELETE", SUBSCRIPTION).expect(204);
    acme.get(SUBSCRIPTION).expect(404);

    let summary =
        |it: &Value| json!([it["type"], it["data"]["principal"], it["data"]["tenant"], it["data"]["details"]["path"]]);
    assert_eq!(
        records(&admin, 0, 9)[6..].iter().map(summary).collect::<Vec<_>>(),
        [
            json!(["weirline.audit.tenant.accessed", "admin", "acme", TOPIC]),
            json!(["weirline.audit.tenant.accessed", "admin", "acme", SUBSCRIPTION]),
            json!(["weirline.audit.subscription.deleted", "admin", "acme", null]),
        ]
    );

    assert_refused(&within(&admin, "absent", "GET", TOPIC), 404, "no tenant");
    assert_refused(&within(&admin, "a b", "GET", TOPIC), 400, "tenant name");
    assert_refused(&admin.send("GET", TOPIC, &[("weirline-tenant", "acme"); 2], b""), 400, "twice");
    within(&acme, "acme", "GET", TOPIC).expect(200);
    for name in ["acme", "absent", "default"] {
        assert_refused(&within(&other, name, "GET", TOPIC), 403, "only the admin token");
    }
}

#[test]
fn tenant_flag_holds_over_http_and_quic() {
    let (node, admin) = start(Node::builder());
    let (acme, other) = (tenant(&admin, "acme", json!({})), tenant(&admin, "other", json!({})));
    subscribe(&acme);
    let cli = |token: &str, arguments: &[&str], input: &[u8]| {
        node.cli(&[arguments, &["--tenant", "acme", "--token", token]].concat(), input)
    };
    assert!(cli(ADMIN, &["topic", "list"], b"").success().contains("orders"));
    assert!(!cli(ADMIN, &["token", "list", "other"], b"").success().contains(acme.path.rsplit('/').next().unwrap()));
    cli(ADMIN, &["publish", "orders"], event("by-operator", "k").to_string().as_bytes()).success();
    assert!(
        cli(ADMIN, &["consume", "orders", "--subscription", "billing", "--max", "1"], b"")
            .success()
            .contains("by-operator")
    );
    assert!(records(&admin, 0, 1).iter().any(|it| it["data"]["operation"] == "quic" && it["subject"] == "acme"));
    run(async {
        let hello = quic::encode(&ClientFrame::Hello { token: Some(other.token), tenant: Some("acme".into()) });
        quic::Raw::connect(&node).await.refused_after(&hello, weirline_wire::Code::Forbidden, "admin token").await;
    });
}
