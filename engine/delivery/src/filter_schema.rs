//! The JSON Schema of a filter, which requests and answers carry as raw text.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

pub(crate) enum FilterSchema {}

impl JsonSchema for FilterSchema {
    fn schema_name() -> Cow<'static, str> {
        "Filter".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let filter = generator.subschema_for::<FilterSchema>();
        let several = json_schema!({"type": "array", "items": filter, "minItems": 1});
        let texts = json_schema!({
            "type": "object",
            "minProperties": 1,
            "additionalProperties": {"type": "string", "minLength": 1},
        });
        json_schema!({
            "type": "object",
            "description": "An expression in one CloudEvents Subscriptions dialect.",
            "minProperties": 1,
            "maxProperties": 1,
            "additionalProperties": false,
            "properties": {
                "exact": texts,
                "prefix": texts,
                "suffix": texts,
                "all": several,
                "any": several,
                "not": filter,
                "sql": {"type": "string", "description": "CloudEvents SQL 1.0."},
            },
        })
    }
}
