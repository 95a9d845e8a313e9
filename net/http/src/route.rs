//! What a route is, and how a request finds its own.

use futures_util::future::LocalBoxFuture;
use http::Method;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use weirline_broker::Action;

use crate::answer::Answer;
use crate::call::Call;
use crate::fault::{Fault, Kind, excerpt};
use crate::routes::ROUTES;

pub(crate) type Handler = for<'a> fn(&'a mut Call) -> LocalBoxFuture<'a, Result<Answer, Fault>>;

/// Who may call a route. The engine enforces it, and is asked before the handler runs as well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Anyone: the handler gets no context, so it can reach nothing that belongs to a tenant.
    Public,
    /// Any caller that is admitted.
    Admitted,
    /// A caller with this action granted.
    Granted(Action),
    /// A caller who may read figures of the whole cluster.
    Monitor,
    /// A caller who administers the cluster.
    Operator,
}

/// What a request does, which decides what happens when its client leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Changes nothing. It is cancelled, and a GET answers HEAD too.
    Reads,
    /// Runs to its end, so that the engine is never stopped between two steps.
    Writes,
    /// Takes deliveries or waits for a reply. It is cancelled, so that nothing goes to someone who has left.
    Consumes,
}

/// Gives the schema of a type.
type Shape = fn(&mut SchemaGenerator) -> Schema;

/// The body of a request or of a successful answer.
#[derive(Clone, Copy, Debug)]
pub enum Content {
    Nothing,
    Json(Shape),
    /// An object with a list as its member of this name.
    List(&'static str, Shape),
    /// The CloudEvents HTTP binding.
    Events,
    /// One event in the JSON format.
    Event,
    /// Text of this media type.
    Text(&'static str),
}

pub(crate) const fn json<T: JsonSchema>() -> Content {
    Content::Json(SchemaGenerator::subschema_for::<T>)
}

pub(crate) const fn list<T: JsonSchema>(member: &'static str) -> Content {
    Content::List(member, SchemaGenerator::subschema_for::<T>)
}

/// One row of [`ROUTES`].
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub method: &'static str,
    /// Segments in braces are parameters.
    pub pattern: &'static str,
    /// The OpenAPI `operationId`.
    pub operation: &'static str,
    pub access: Access,
    pub effect: Effect,
    pub summary: &'static str,
    /// The query parameters. Any other is refused.
    pub query: &'static [&'static str],
    pub request: Content,
    pub answer: Content,
    pub(crate) handler: Handler,
}

impl Route {
    pub(crate) const fn new(
        (method, pattern): (&'static str, &'static str),
        operation: &'static str,
        access: Access,
        handler: Handler,
        summary: &'static str,
    ) -> Route {
        let effect = if matches!(method.as_bytes(), b"GET" | b"OPTIONS") { Effect::Reads } else { Effect::Writes };
        let nothing = Content::Nothing;
        Route {
            method,
            pattern,
            operation,
            access,
            effect,
            summary,
            query: &[],
            request: nothing,
            answer: nothing,
            handler,
        }
    }

    pub(crate) const fn query(self, query: &'static [&'static str]) -> Route {
        Route { query, ..self }
    }

    pub(crate) const fn takes(self, request: Content) -> Route {
        Route { request, ..self }
    }

    pub(crate) const fn gives(self, answer: Content) -> Route {
        Route { answer, ..self }
    }

    pub(crate) const fn consumes(self) -> Route {
        Route { effect: Effect::Consumes, ..self }
    }

    /// The route of the same path with this method.
    pub(crate) fn sibling(&self, method: &str) -> Option<&'static Route> {
        ROUTES.iter().find(|route| route.method == method && route.pattern == self.pattern)
    }

    /// Whether it is about something that a PUT sets, and that so has an `ETag`.
    pub(crate) fn has_settings(&self) -> bool {
        matches!(self.method, "GET" | "PUT" | "DELETE") && self.sibling("PUT").is_some()
    }

    /// Whether it takes `If-Match` and `If-None-Match`.
    pub(crate) fn is_conditional(&self) -> bool {
        self.effect == Effect::Writes && self.has_settings()
    }

    /// The names of the path's parameters, in order.
    pub fn parameters(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.pattern.split('/').filter_map(parameter_name)
    }

    /// The values of the path's parameters, still percent-encoded.
    pub(crate) fn arguments<'a>(&self, path: &'a str) -> impl Iterator<Item = (&'static str, &'a str)> + use<'a> {
        let segments = self.pattern.split('/').zip(path.split('/'));
        segments.filter_map(|(pattern, segment)| Some((parameter_name(pattern)?, segment)))
    }

    fn methods(&self) -> impl Iterator<Item = &'static str> + use<> {
        [self.method].into_iter().chain((self.method == "GET" && self.effect == Effect::Reads).then_some("HEAD"))
    }

    fn matches(&self, path: &str) -> bool {
        let mut segments = path.split('/');
        let fits = |pattern: &str, segment: &str| pattern == segment || pattern.starts_with('{') && !segment.is_empty();
        self.pattern.split('/').all(|pattern| segments.next().is_some_and(|segment| fits(pattern, segment)))
            && segments.next().is_none()
    }
}

/// The routes of `parts`, which are `N` in all, as one table.
pub(crate) const fn joined<const N: usize>(parts: &[&[Route]]) -> [Route; N] {
    let (mut all, mut filled, mut part, mut at) = ([parts[0][0]; N], 0, 0, 0);
    while filled < N {
        all[filled] = parts[part][at];
        filled += 1;
        at += 1;
        if at == parts[part].len() {
            part += 1;
            at = 0;
        }
    }
    all
}

fn parameter_name(segment: &str) -> Option<&str> {
    segment.strip_prefix('{')?.strip_suffix('}')
}

pub(crate) fn find(method: &Method, path: &str) -> Result<&'static Route, Fault> {
    let serves = |route: &&Route| route.methods().any(|served| served == method.as_str()) && route.matches(path);
    if let Some(route) = ROUTES.iter().find(serves) {
        return Ok(route);
    }
    let allowed: Vec<&str> = ROUTES.iter().filter(|route| route.matches(path)).flat_map(Route::methods).collect();
    let path = excerpt(path.as_bytes());
    if allowed.is_empty() {
        return Err(Fault::new(Kind::NoSuchRoute, format!("no route matches {path}; /openapi.json lists them")));
    }
    let allowed = allowed.join(", ");
    let detail = format!("{path} takes {allowed}, not {}", excerpt(method.as_str().as_bytes()));
    Err(Fault::new(Kind::MethodNotAllowed, detail).with_header(http::header::ALLOW, &allowed))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_route_is_reached_by_its_own_method_and_pattern() {
        for route in ROUTES {
            let path = route.pattern.replace(['{', '}'], "");
            assert_eq!(find(&route.method.parse().unwrap(), &path).unwrap().operation, route.operation);
            assert!(route.arguments(&path).eq(route.parameters().map(|name| (name, name))));
        }
    }

    #[test]
    fn wrong_method_is_answered_with_the_right_ones() {
        let allowed = |method, path| {
            let answer = find(&method, path).unwrap_err().into_answer();
            assert_eq!(answer.status(), 405);
            answer.headers()["allow"].to_str().unwrap().to_owned()
        };
        assert_eq!(allowed(Method::POST, "/v1/topics/a"), "PUT, GET, HEAD, DELETE");
        assert_eq!(allowed(Method::HEAD, "/v1/topics/a/subscriptions/b/stream"), "GET");
    }

    #[test]
    fn path_must_match_in_full() {
        for path in ["/v1", "/v1/topics/", "/v1/topics//subscriptions", "/v1/topics/a/events/b", "*", "/V1/topics"] {
            assert_eq!(find(&Method::GET, path).unwrap_err().into_answer().status(), 404, "{path}");
        }
    }
}
