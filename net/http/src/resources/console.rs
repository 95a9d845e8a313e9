//! The web console's files, which are part of the binary. They hold no data: the pages call the API like any client.

use http::HeaderValue;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY};

use super::Outcome;
use crate::answer;
use crate::call::Call;
use crate::fault::{Fault, Kind};

pub(crate) const PAGE_TYPE: &str = "text/html; charset=utf-8";
pub(crate) const STYLE_TYPE: &str = "text/css; charset=utf-8";
pub(crate) const SCRIPT_TYPE: &str = "text/javascript; charset=utf-8";

/// Nothing comes from elsewhere or goes there, nothing inline runs, and no script may parse a string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! scripts {
    ($($name:literal)*) => {
        &[$((concat!($name, ".js"), include_str!(concat!("../../console/scripts/", $name, ".js"))),)*]
    };
}

const SCRIPTS: &[(&str, &str)] = scripts!(
    "actions" "activity" "api" "caller" "chart" "commands" "dom" "event" "events" "format" "json" "letters" "links"
    "lists" "live" "main" "map" "overview" "parts" "places" "publish" "rows" "subscription" "topic" "trace"
);

fn file(media_type: &'static str, text: &'static str) -> Outcome {
    let mut answer = answer::whole(media_type, text);
    // Without caching, an upgrade never leaves a browser with files of two versions.
    for (name, value) in
        [(CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-cache"), (REFERRER_POLICY, "no-referrer")]
    {
        answer.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Ok(answer)
}

pub(crate) async fn page(_: &mut Call) -> Outcome {
    file(PAGE_TYPE, include_str!("../../console/index.html"))
}

pub(crate) async fn style(_: &mut Call) -> Outcome {
    file(STYLE_TYPE, include_str!("../../console/style.css"))
}

pub(crate) async fn script(call: &mut Call) -> Outcome {
    let wanted = call.name("script");
    match SCRIPTS.iter().find(|(name, _)| *name == wanted) {
        Some((_, text)) => file(SCRIPT_TYPE, text),
        None => Err(Fault::new(Kind::NoSuchRoute, "the console has no such script")),
    }
}

#[cfg(test)]
mod tests {
    use super::SCRIPTS;

    #[test]
    fn every_imported_script_is_embedded() {
        let lines = SCRIPTS.iter().flat_map(|(_, text)| text.lines());
        let names: Vec<&str> = lines.filter_map(|line| line.split_once(" from \"./")?.1.strip_suffix("\";")).collect();
        assert!(names.contains(&"api.js"));
        for name in names {
            assert!(SCRIPTS.iter().any(|(embedded, _)| *embedded == name), "{name}");
        }
    }
}
