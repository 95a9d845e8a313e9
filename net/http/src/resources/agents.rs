//! Agents, and what their workers ask about tasks.

use weirline_agents::{Card, Detail, TaskId};
use weirline_broker::Problem;

use super::Outcome;
use crate::answer;
use crate::call::Call;

pub(crate) async fn list(call: &mut Call) -> Outcome {
    Ok(answer::list("agents", &call.services().agents.registry.list(call.context()).await?))
}

pub(crate) async fn put(call: &mut Call) -> Outcome {
    let mut card: Card = call.json().await?;
    // An agent as a GET gives it. No card has such a member.
    if let Some(serde_json::Value::Object(inner)) = card.remove("card") {
        card = inner;
    }
    Ok(answer::stored(call.services().agents.registry.put(call.context(), &call.name("agent"), card).await?))
}

pub(crate) async fn show(call: &mut Call) -> Outcome {
    Ok(answer::json(&call.services().agents.registry.get(call.context(), &call.name("agent")).await?))
}

pub(crate) async fn delete(call: &mut Call) -> Outcome {
    call.services().agents.registry.delete(call.context(), &call.name("agent")).await?;
    Ok(answer::no_content())
}

pub(crate) async fn task(call: &mut Call) -> Outcome {
    let id = TaskId::from(&*call.name("task"));
    let record = call.services().agents.tasks.record(call.context(), &call.name("agent"), &id).await;
    Ok(answer::json(&record.map_err(Problem::from)?))
}

pub(crate) async fn content(call: &mut Call) -> Outcome {
    let room = call.room_for_page().await?;
    let (id, detail) = (TaskId::from(&*call.name("task")), Detail { history: None, artifacts: true });
    let task = call
        .services()
        .agents
        .tasks
        .get(call.context(), &call.name("agent"), &id, detail)
        .await
        .map_err(Problem::from)?;
    Ok(answer::whole(answer::JSON, room.fill(0, |json| answer::write_json(&task, json)).await?))
}
