//! The JSON Schema of an event in the JSON format.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

impl JsonSchema for crate::Event {
    fn schema_name() -> Cow<'static, str> {
        "Event".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let required = json_schema!({"type": "string", "minLength": 1});
        let optional = json_schema!({"type": ["string", "null"], "minLength": 1});
        json_schema!({
            "type": "object",
            "description": "A CloudEvent in the JSON format. Other members are extension attributes.",
            "required": ["specversion", "id", "source", "type"],
            "properties": {
                "specversion": {"type": "string", "const": "1.0"},
                "id": required,
                "source": required,
                "type": required,
                "time": {"type": ["string", "null"], "format": "date-time"},
                "subject": optional,
                "datacontenttype": optional,
                "dataschema": optional,
                "partitionkey": {"description": "Events with one key stay in order."},
                "expirytime": {
                    "type": ["string", "null"],
                    "format": "date-time",
                    "description": "It is not delivered after this time.",
                },
                "data": {},
                "data_base64": {"type": ["string", "null"], "contentEncoding": "base64"},
            },
            "additionalProperties": {"type": ["string", "integer", "boolean", "null"]},
        })
    }
}
