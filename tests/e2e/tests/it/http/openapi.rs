//! Checks answers against an OpenAPI document. It is stricter than JSON Schema: a field that the document does not
//! describe is a failure.

use serde_json::Value;
use weirline_e2e::Response;

pub struct Document(pub Value);

impl Document {
    pub fn resolve<'a>(&'a self, value: &'a Value) -> &'a Value {
        value["$ref"].as_str().map_or(value, |reference| self.0.pointer(&reference[1..]).unwrap())
    }

    /// Each operation's method, pattern and description.
    pub fn operations(&self) -> impl Iterator<Item = (String, &str, &Value)> {
        self.0["paths"].as_object().unwrap().iter().flat_map(|(pattern, methods)| {
            methods.as_object().unwrap().iter().map(|(method, rest)| (method.to_uppercase(), pattern.as_str(), rest))
        })
    }

    pub fn operation(&self, method: &str, target: &str) -> Option<&Value> {
        let segments: Vec<&str> = target.split('?').next().unwrap().split('/').collect();
        let fits = |pattern: &str| {
            pattern.split('/').count() == segments.len()
                && pattern.split('/').zip(&segments).all(|(part, segment)| part == *segment || part.starts_with('{'))
        };
        self.operations().find(|(its, pattern, _)| its == method && fits(pattern)).map(|(.., operation)| operation)
    }

    #[track_caller]
    pub fn check(&self, operation: &Value, response: &Response) {
        let name = format!("{} gave {} {}", operation["operationId"], response.status, response.text());
        let described = self.resolve(&operation["responses"][response.status.to_string()]);
        assert!(described.is_object(), "the status is not described: {name}");
        for header in described["headers"].as_object().into_iter().flat_map(|headers| headers.keys()) {
            assert!(response.header(header).is_some(), "{header} is missing: {name}");
        }
        let Some(media_type) = response.header("content-type") else {
            return assert!(described["content"].is_null() && response.body.is_empty(), "{name}");
        };
        let schema = &described["content"][media_type]["schema"];
        assert!(schema.is_object(), "{media_type} is not described: {name}");
        if media_type.ends_with("json") {
            assert_eq!(self.validate(schema, &response.json(), "body"), Ok(()), "{name}");
        }
    }

    /// What a reference points to, with the fields that are described beside it.
    fn joined(&self, schema: &Value) -> Value {
        let mut joined = self.resolve(schema).clone();
        if let Some(choices) =
            joined.get_mut("anyOf").and_then(Value::as_array_mut).filter(|_| schema["$ref"].is_string())
        {
            let beside = |choice: &Value| {
                let mut both = self.joined(choice);
                schema["properties"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .for_each(|(name, it)| both["properties"][name] = it.clone());
                both
            };
            *choices = choices.iter().map(beside).collect();
        } else if schema["$ref"].is_string() {
            for (name, property) in schema["properties"].as_object().into_iter().flatten() {
                joined["properties"][name] = property.clone();
            }
            if let Some(required) = schema["required"].as_array() {
                joined["required"] =
                    joined["required"].as_array().into_iter().flatten().chain(required).cloned().collect();
            }
        }
        joined
    }

    fn validate(&self, schema: &Value, value: &Value, path: &str) -> Result<(), String> {
        let schema = &self.joined(schema);
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_f64() => "number",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        let allows = |keyword: &str, found: &Value| match &schema[keyword] {
            Value::Null => true,
            Value::Array(choices) => choices.contains(found),
            only => only == found,
        };
        let one_fits = |choices: &Vec<Value>| choices.iter().any(|choice| self.validate(choice, value, path).is_ok());
        let fits = allows("type", &kind.into()) && allows("enum", value) && allows("const", value);
        if !(fits && ["oneOf", "anyOf"].iter().all(|keyword| schema[keyword].as_array().is_none_or(one_fits))) {
            return Err(format!("{path} is {value}, which is not {schema}"));
        }
        for item in value.as_array().into_iter().flatten() {
            self.validate(&schema["items"], item, &format!("{path}[]"))?;
        }
        for name in schema["required"].as_array().into_iter().flatten() {
            value.get(name.as_str().unwrap()).ok_or_else(|| format!("{path} lacks {name}"))?;
        }
        for (name, member) in value.as_object().into_iter().flatten() {
            match schema["properties"].get(name).or(schema.get("additionalProperties").filter(|it| it.is_object())) {
                Some(schema) => self.validate(schema, member, &format!("{path}.{name}"))?,
                None if schema["properties"].is_null() => {}
                None => return Err(format!("{path}.{name} is not described")),
            }
        }
        Ok(())
    }
}
