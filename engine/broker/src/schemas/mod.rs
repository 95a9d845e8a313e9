//! A topic's JSON Schemas: storing them here, and holding publishes to them in `checker`.

mod checker;

use std::rc::Rc;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use weirline_access::{Access, Action, Context};
use weirline_control::{Command, SCHEMA_BYTES, Schema, SchemaChange, Topic};
use weirline_core::{Code, Core, Problem};
use weirline_schema::{CompiledSchema, check_compatible, is_same};

pub(crate) use self::checker::{Checker, Submitted};

const TYPE_BYTES: usize = 255;

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "EventSchema")]
pub struct SchemaView {
    /// Of the events whose data it describes.
    #[serde(rename = "type")]
    pub event_type: String,
    /// It rises with each change, from 1.
    pub version: u32,
    /// A JSON Schema, as it was given.
    #[schemars(with = "serde_json::Value")]
    pub schema: Box<RawValue>,
}

impl SchemaView {
    fn of(event_type: &str, Schema { version, text }: &Schema) -> SchemaView {
        let schema = RawValue::from_string(text.to_string()).unwrap_or_default();
        SchemaView { event_type: event_type.to_owned(), version: *version, schema }
    }
}

/// What a PUT may do.
#[derive(Clone, Copy, Debug, Default)]
pub struct SchemaOptions {
    /// Store it even if it would refuse what the present version takes.
    pub force: bool,
    /// Give the answer, and change nothing.
    pub dry_run: bool,
}

pub struct Schemas {
    core: Rc<Core>,
    access: Rc<Access>,
    checker: Rc<Checker>,
}

fn missing(topic: &Topic, event_type: &str) -> Problem {
    let shown = &event_type[..event_type.floor_char_boundary(TYPE_BYTES)];
    Problem::new(Code::NotFound, format!("topic {:?} has no schema for the type {shown:?}", topic.name))
}

impl Schemas {
    pub(crate) fn new(core: &Rc<Core>, access: &Rc<Access>, checker: &Rc<Checker>) -> Schemas {
        Schemas { core: core.clone(), access: access.clone(), checker: checker.clone() }
    }

    /// By their types.
    pub async fn list(&self, context: &Context, topic: &str) -> Result<Vec<SchemaView>, Problem> {
        let topic = self.topic(context, topic, Action::Describe).await?;
        Ok(topic.schemas.iter().map(|(event_type, schema)| SchemaView::of(event_type, schema)).collect())
    }

    pub async fn get(&self, context: &Context, topic: &str, event_type: &str) -> Result<SchemaView, Problem> {
        let topic = self.topic(context, topic, Action::Describe).await?;
        Ok(SchemaView::of(event_type, topic.schemas.get(event_type).ok_or_else(|| missing(&topic, event_type))?))
    }

    /// Stores a schema, and says whether the type had none. The same one again changes nothing.
    pub async fn put(
        &self,
        context: &Context,
        topic: &str,
        event_type: &str,
        text: &[u8],
        options: SchemaOptions,
    ) -> Result<(SchemaView, bool), Problem> {
        self.access.check_unprotected(context, topic)?;
        let topic = self.topic(context, topic, Action::Manage).await?;
        // No URL could name a type of dots alone.
        let is_dots = event_type.bytes().all(|byte| byte == b'.');
        if is_dots || event_type.len() > TYPE_BYTES || event_type.contains(char::is_control) {
            let rule = "more than dots, and no control character";
            return Err(Problem::invalid(format!("the type must have at most {TYPE_BYTES} bytes, {rule}")));
        }
        if text.len() > SCHEMA_BYTES {
            return Err(Problem::new(Code::TooLarge, format!("a schema can have {SCHEMA_BYTES} bytes at most")));
        }
        let text = str::from_utf8(text).map_err(|_| Problem::invalid("the schema is not UTF-8"))?;
        let (text, old): (Arc<str>, _) = (text.trim().into(), topic.schemas.get(event_type));
        if let Some(old) = old.filter(|old| is_same(&old.text, &text)) {
            return Ok((SchemaView::of(event_type, old), false));
        }
        let (judged, replaced) = (text.clone(), old.filter(|_| !options.force).cloned());
        self.checker.aside(topic.tenant, move || judge(&judged, replaced)).await?;
        let new = Schema { version: old.map_or(1, |old| old.version.saturating_add(1)), text };
        if !options.dry_run {
            let details = json!({"type": event_type, "version": new.version, "forced": options.force});
            self.change(context, &topic, (event_type, Some(new.text.clone())), ("schema.updated", details)).await?;
        }
        Ok((SchemaView::of(event_type, &new), old.is_none()))
    }

    pub async fn delete(&self, context: &Context, topic: &str, event_type: &str) -> Result<(), Problem> {
        self.access.check_unprotected(context, topic)?;
        let topic = self.topic(context, topic, Action::Manage).await?;
        topic.schemas.get(event_type).ok_or_else(|| missing(&topic, event_type))?;
        self.change(context, &topic, (event_type, None), ("schema.deleted", json!({"type": event_type}))).await
    }

    async fn topic(&self, context: &Context, name: &str, action: Action) -> Result<Rc<Topic>, Problem> {
        self.core.control.try_catch_up().await?;
        self.access.topic_for(context, name, action).await
    }

    /// It is refused if another change of that schema has come first.
    async fn change(
        &self,
        context: &Context,
        topic: &Topic,
        (event_type, text): (&str, Option<Arc<str>>),
        (action, details): (&str, serde_json::Value),
    ) -> Result<(), Problem> {
        let replaces = topic.schemas.get(event_type).map(Schema::fingerprint);
        let command = Command::Schema(SchemaChange { topic: topic.id, event_type: event_type.into(), replaces, text });
        let record = self.access.audit.record_of(context, action, &topic.name, details);
        match self.core.control.propose(command.audited(record).provided(context.precondition())).await {
            Err(problem) if problem.code == Code::PreconditionFailed && context.precondition().is_none() => {
                Err(Problem::new(Code::Conflict, "the schema was changed while the request was under way; try again"))
            }
            answer => {
                answer?;
                // Each partition's leader checks events against its own copy.
                self.access.spread().await;
                Ok(())
            }
        }
    }
}

fn judge(text: &str, replaced: Option<Schema>) -> Result<(), Problem> {
    CompiledSchema::new(text).map_err(|cause| Problem::invalid(format!("the schema is not valid: {cause}")))?;
    let Some(Schema { version, text: old }) = replaced else { return Ok(()) };
    check_compatible(&old, text).map_err(|cause| {
        let advice = "to store it all the same, give --force, or force=true";
        Problem::new(Code::Conflict, format!("the schema is not compatible with version {version}: {cause}; {advice}"))
    })
}
