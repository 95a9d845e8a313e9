//! One routed and admitted request, as a handler sees it.

use std::borrow::Cow;
use std::rc::Rc;
use std::str::FromStr;

use bytes::Bytes;
use http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use url::form_urlencoded;
use weirline_broker::delivery::MANY_TOPICS;
use weirline_broker::{Broker, Context};
use weirline_services::Services;

use crate::application::Application;
use crate::client::Client;
use crate::encoding::Encoding;
use crate::fault::{Fault, Kind, excerpt};
use crate::json;
use crate::route::{Access, Route};
use crate::unsent::Room;
use crate::upload::{Limit, Upload};

/// The most that the engine puts in a page of events, but for its last.
const PAGE_BYTES: usize = 8 << 20;

pub(crate) struct Call {
    pub application: Rc<Application>,
    pub client: Rc<Client>,
    pub route: &'static Route,
    pub head: Parts,
    pub upload: Upload,
    /// `None` only on a public route.
    pub context: Option<Context>,
}

impl Call {
    pub(crate) fn broker(&self) -> &Broker {
        &self.application.broker
    }

    pub(crate) fn services(&self) -> &Services {
        &self.application.services
    }

    pub(crate) fn context(&self) -> &Context {
        self.context.as_ref().expect("only a public route has no context, and its handler asks for none")
    }

    /// A parameter of the path. The engine checks names, so bytes that are not UTF-8 are refused there.
    pub(crate) fn name(&self, parameter: &str) -> Cow<'_, str> {
        let found = self.route.arguments(self.head.uri.path()).find(|(name, _)| *name == parameter);
        percent_decode_str(found.expect("a handler asks only for its route's parameters").1).decode_utf8_lossy()
    }

    /// The routes of a subscription over many topics name none.
    pub(crate) fn topic(&self) -> Cow<'_, str> {
        if self.route.parameters().any(|name| name == "topic") { self.name("topic") } else { MANY_TOPICS.into() }
    }

    pub(crate) fn subscription(&self) -> Cow<'_, str> {
        self.name("subscription")
    }

    pub(crate) fn path_number<T: FromStr>(&self, parameter: &str) -> Result<T, Fault> {
        number(parameter, &self.name(parameter))
    }

    pub(crate) fn query(&self, parameter: &str) -> Option<String> {
        self.query_pairs().find(|(name, _)| name == parameter).map(|(_, value)| value.into_owned())
    }

    pub(crate) fn query_number<T: FromStr>(&self, parameter: &str) -> Result<Option<T>, Fault> {
        self.query(parameter).map(|text| number(parameter, &text)).transpose()
    }

    /// An empty value counts as an absent parameter.
    fn query_pairs(&self) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>)> {
        form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes()).filter(|pair| !pair.1.is_empty())
    }

    /// Refuses a query parameter that the route would ignore. Probes and scrapers add their own, and may.
    pub(crate) fn check_query(&self) -> Result<(), Fault> {
        let mut seen = Vec::new();
        for (name, _) in self.query_pairs().filter(|_| self.route.access != Access::Public) {
            let shown = excerpt(name.as_bytes());
            if !self.route.query.contains(&name.as_ref()) {
                let detail = format!("unknown query parameter {shown}; {}", json::advice(&name, self.route.query));
                return Err(Fault::new(Kind::InvalidParameter, detail));
            }
            if seen.contains(&name) {
                return Err(Fault::new(Kind::InvalidParameter, format!("the query parameter {shown} is given twice")));
            }
            seen.push(name);
        }
        Ok(())
    }

    /// The body as JSON, whatever its `Content-Type` says: `curl -d` calls it a form.
    pub(crate) async fn json<T: DeserializeOwned>(&mut self) -> Result<T, Fault> {
        let text = self.json_text().await?;
        // A PUT may hold all that a GET gave.
        let schema = (self.route.method == "PUT").then(|| crate::openapi::request_schema(self.route));
        let settings = schema.and_then(|schema| crate::editing::settings_in(json::without_mark(&text), schema));
        json::parse(settings.as_ref().map_or(&text, |settings| settings.get().as_bytes()))
    }

    /// The body's text, within the limit for JSON.
    pub(crate) async fn json_text(&mut self) -> Result<Bytes, Fault> {
        let bytes = self.application.settings.json_bytes;
        let limit = Limit { bytes, setting: "http.json_bytes", always_reserve: false };
        self.body(limit).await
    }

    /// The body, decoded if it came compressed.
    pub(crate) async fn body(&mut self, limit: Limit) -> Result<Bytes, Fault> {
        self.upload.read(&self.application.broker, limit, Encoding::of(&self.head.headers)?).await
    }

    /// The memory for an answer that holds events. Reserve it before they are fetched, so that clients that do not
    /// read cannot pile them up.
    pub(crate) fn room(&self) -> Room {
        self.application.unsent.room(self.context().tenant())
    }

    /// The memory for a page of events, reserved.
    pub(crate) async fn room_for_page(&self) -> Result<Room, Fault> {
        let mut room = self.room();
        room.reserve(PAGE_BYTES).await?;
        Ok(room)
    }
}

fn number<T: FromStr>(parameter: &str, text: &str) -> Result<T, Fault> {
    text.parse().map_err(|_| {
        let detail = format!("{parameter} must be a whole number in range, not {}", excerpt(text.as_bytes()));
        Fault::new(Kind::InvalidParameter, detail)
    })
}
