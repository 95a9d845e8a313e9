//! `weirline context`: add, list, show, use and delete named contexts. None of it reaches a server, or prints a token.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::connection::ConnectionFlags;
use crate::contexts::{Contexts, Profile};
use crate::output::{self, cell};
use crate::values;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    flags: ConnectionFlags,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Keep the connection flags and variables under a name, or change those that are given
    #[command(visible_aliases = ["create", "save"])]
    Add {
        /// The context's name
        #[arg(value_parser = values::name)]
        name: String,
        /// Also use it from now on
        #[arg(long = "use", visible_alias = "select")]
        select: bool,
    },
    /// List the contexts
    #[command(visible_alias = "ls")]
    List,
    /// Show a context, without its token
    #[command(visible_aliases = ["describe", "info"])]
    Show {
        /// The context's name [default: the one in use]
        name: Option<String>,
    },
    /// Use a context for every command from now on
    #[command(visible_alias = "select")]
    Use {
        /// The context's name
        name: String,
    },
    /// Use no context from now on
    #[command(visible_alias = "unselect")]
    Unset,
    /// Delete a context
    #[command(visible_alias = "rm")]
    Delete {
        /// The context's name
        name: String,
    },
}

pub fn run(Arguments { action, flags }: Arguments) -> anyhow::Result<()> {
    let (json, text) = match action {
        Action::Add { name, select } => Contexts::edit(|all| {
            let said = add(all, &name, flags.profile())?;
            all.current = select.then(|| name.clone()).or(all.current.take());
            let hint = format!("; use it with --context {name}, or `weirline context use {name}`");
            Ok((view(all, &name)?, said + if all.current.as_ref() == Some(&name) { "; it is in use" } else { &hint }))
        })?,
        Action::List => {
            let all = Contexts::load()?;
            let views: Value = all.contexts.keys().map(|name| view(&all, name)).collect::<anyhow::Result<_>>()?;
            let table = output::table_of(["name", "in_use", "servers", "tenant", "credential"], &views);
            (json!({"contexts": views}), table)
        }
        Action::Show { name } => {
            let all = Contexts::load()?;
            let name = name.or(flags.context).or(all.current.clone()).context("no context is in use; name one")?;
            let view = view(&all, &name)?;
            let labels = ["Name", "In use", "Servers", "Tenant", "Credential", "CA", "MTU"];
            let rows = labels.map(|label| (label, cell(&view[label.to_lowercase().replace(' ', "_")])));
            (view, output::properties(rows))
        }
        Action::Use { name } => Contexts::edit(|all| {
            all.current = Some(name.clone());
            Ok((view(all, &name)?, format!("Using context {name}")))
        })?,
        Action::Unset => Contexts::edit(|all| {
            all.current = None;
            Ok((json!({}), "Using no context".to_owned()))
        })?,
        Action::Delete { name } => Contexts::edit(|all| {
            all.named(&name)?;
            all.contexts.remove(&name);
            all.current.take_if(|current| *current == name);
            Ok((json!({}), format!("Deleted context {name}")))
        })?,
    };
    output::print(&if flags.json { json.to_string() } else { text })
}

fn add(all: &mut Contexts, name: &str, mut given: Profile) -> anyhow::Result<String> {
    ensure!(given.token.is_none() || given.token_file.is_none(), "give a token or a token file, not both");
    for file in
        [&mut given.token_file, &mut given.ca, &mut given.client_cert, &mut given.client_key].into_iter().flatten()
    {
        // Later commands run in other folders.
        *file = std::path::absolute(&*file)?;
    }
    // What was for one cluster must not follow the name to another.
    let stays = |old: &&Profile| given.servers.is_empty() || given.servers.iter().any(|it| old.servers.contains(it));
    let (done, profile) = match all.contexts.get(name).map(|old| Some(old).filter(stays)) {
        None => ("Added", given),
        Some(None) => ("Replaced", given),
        Some(Some(old)) => ("Changed", given.over(old)),
    };
    ensure!(!profile.servers.is_empty(), "give the context's servers with --server");
    let said = format!("{done} context {name}, for {} with {}", profile.servers.join(","), credential(&profile));
    all.contexts.insert(name.to_owned(), profile);
    Ok(said)
}

fn credential(profile: &Profile) -> String {
    match profile {
        Profile { token: Some(_), .. } => "a token".to_owned(),
        Profile { token_file: Some(file), .. } => format!("the token in {}", file.display()),
        Profile { client_cert: Some(file), .. } => format!("the certificate {}", file.display()),
        _ => "no credential".to_owned(),
    }
}

fn view(all: &Contexts, name: &str) -> anyhow::Result<Value> {
    let profile @ Profile { servers, tenant, ca, mtu, .. } = all.named(name)?;
    let (in_use, ca) = (all.current.as_deref() == Some(name), ca.as_ref().map(|ca| ca.to_string_lossy()));
    Ok(json!({
        "name": name, "in_use": in_use, "servers": servers, "tenant": tenant, "credential": credential(profile),
        "ca": ca, "mtu": mtu,
    }))
}
