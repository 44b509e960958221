//! The entries of one request or file, as events where they say whose they are, and else as spans to link.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde_json::{Value, json};

use super::conventions::{self, Harness, Operation};
use super::span::{Ancestry, Call, Draft, Ids, Kind, Signature, Span, SpanId, TOOL_REQUESTS, Tool};
use super::tree::Tree;
use super::values::{Attributes, NANOS_PER_MS, Nanos};
use super::{Entry, Settings, copies, envelope};
use crate::domain::event::{Cause, Event};
use crate::domain::units::hash;
use crate::formats::codec::{self, BadRecord, json};
use crate::formats::embedding;

/// A client puts this on the spans of the calls that it reports itself.
const REPORTED_AS: &str = "rotwatch.reported_as";

/// Each item comes with the position of its entry.
#[derive(Debug, Default)]
pub struct Mapped {
    /// In order of time.
    pub events: Vec<(usize, Event)>,
    /// For a `Linker`, in the order in which they ended. That is the order in which exporters send them.
    pub spans: Vec<(usize, Span)>,
    pub rejected: Vec<(usize, BadRecord)>,
    /// Entries that give no event: those about something else, and second records of one call.
    pub unrelated: usize,
}

pub fn map(entries: &[Entry], settings: &Settings) -> Mapped {
    let (tree, mut seen) = (Tree::new(entries, settings), HashSet::new());
    let (mut operations, mut others) = (Vec::new(), Vec::new());
    for (position, entry) in entries.iter().enumerate().filter(|(_, entry)| seen.insert(entry.id())) {
        match conventions::read(entry) {
            Some(operation) => operations.push(Operation { position, ..operation }),
            None => others.push(position),
        }
    }
    let mut operations = copies::merge(operations, &tree);
    operations.sort_by_key(|operation| (operation.at, entries[operation.position].start));

    let mapper = Mapper::new(&tree, &operations, settings);
    let mut mapped = Mapped { unrelated: entries.len() - operations.len(), ..Mapped::default() };
    for operation in &operations {
        let position = operation.position;
        let taken = match &operation.harness {
            Some(harness) => {
                mapper.of_harness(operation, harness).map(|it| mapped.events.push((position, it)))
            }
            None => mapper.of_library(operation).map(|span| mapped.spans.push((position, span))),
        };
        if let Err(why) = taken {
            mapped.rejected.push((position, entries[position].blame(&why)));
        }
    }
    let copies = operations.iter().flat_map(|operation| &operation.copies);
    mapped.spans.extend(copies.map(|at| (*at, mapper.span(*at, Ids::default(), Kind::Copy))));
    mapped.spans.extend(others.into_iter().filter_map(|at| Some((at, mapper.of_structure(at)?))));
    mapped.spans.sort_by_cached_key(|(at, span)| {
        (span.end, span.kind == Kind::Copy, Reverse(tree.lineage(*at).count()), entries[*at].start)
    });
    mapped
}

struct Mapper<'a> {
    tree: &'a Tree<'a>,
    settings: &'a Settings,
    /// A hash of each resource. Many entries share one.
    resources: HashMap<*const Attributes, u64>,
    /// The positions of tools' spans.
    tools: HashSet<usize>,
    /// Traces with a result on a tool's span, whose results needn't be read from prompts.
    traces_with_results: HashSet<&'a str>,
    /// The tools under each parent, by the ids of its trace and its span, in order of their start.
    tools_under: HashMap<(&'a str, &'a str), Vec<&'a Operation>>,
}

impl<'a> Mapper<'a> {
    fn new(tree: &'a Tree, operations: &'a [Operation], settings: &'a Settings) -> Self {
        let mut tools =
            Vec::from_iter(operations.iter().filter(|operation| operation.kind == Cause::ToolCall));
        tools.sort_by_key(|tool| tree.entries[tool.position].start);
        let mut tools_under = HashMap::<_, Vec<_>>::new();
        for (tool, entry) in tools.iter().map(|tool| (*tool, &tree.entries[tool.position])) {
            tools_under.entry((&*entry.trace_id, &*entry.parent_id)).or_default().push(tool);
        }
        let with_text = tools.iter().filter(|tool| !tool.fields["result"].is_null());
        let traces_with_results = with_text.map(|tool| &*tree.entries[tool.position].trace_id).collect();
        let tools = tools.into_iter().flat_map(Operation::positions).collect();
        let mut resources = HashMap::new();
        for resource in operations.iter().map(|operation| &tree.entries[operation.position].resource) {
            resources.entry(Arc::as_ptr(resource)).or_insert_with(|| hash(&json::print(&**resource)));
        }
        Self { tree, settings, resources, tools, traces_with_results, tools_under }
    }

    /// When a call's first tool began, if that was before the call's span ended. Google's ADK keeps the span
    /// open while its tools run, a stream starts them as it goes, and JavaScript rounds a span's start.
    fn early_tool(&self, call: &Operation) -> Option<Nanos> {
        let entry = &self.tree.entries[call.position];
        let start = |tool: &Operation| self.tree.entries[tool.position].start;
        let during = |parent: &'a str| {
            let tools = self.tools_under.get(&(&*entry.trace_id, parent)).map_or(&[][..], Vec::as_slice);
            let later = &tools[tools.partition_point(|tool| start(tool) <= entry.start)..];
            later.iter().take(TOOL_REQUESTS).take_while(move |tool| start(tool) < entry.end)
        };
        let is_its_own = |tool: &&&Operation| {
            entry.messages.requests.iter().any(|request| tool.fields["call_id"] == request.id)
                || entry.end - start(tool) < (entry.end - entry.start) / 10
        };
        let children = Some(&*entry.span_id).filter(|id| !id.is_empty()).and_then(|id| during(id).next());
        children.or_else(|| during(&entry.parent_id).find(is_its_own)).map(|tool| start(tool))
    }

    fn of_harness(&self, operation: &Operation, harness: &Harness) -> Result<Event, BadRecord> {
        let ids = self.tree.ids(self.tree.lineage(operation.position));
        let session = self.session(operation, &ids)?;
        let main = ids.agent_id.as_ref().unwrap_or(&session);
        let id = |sub: &Option<String>| sub.as_ref().map_or(main.clone(), |sub| format!("{main}/{sub}"));
        let owner = json!({
            "agent_id": id(&harness.sub_agent),
            "session_id": session,
            "agent_name": ids.name.as_deref().unwrap_or(harness.name),
            "parent_agent_id": harness.sub_agent.is_some().then(|| id(&harness.spawned_by)),
            "labels": {"harness": harness.name},
        });
        self.event(operation, owner)
    }

    fn of_library(&self, operation: &Operation) -> Result<Span, BadRecord> {
        let (tree, position) = (self.tree, operation.position);
        let own: HashSet<_> = operation.positions().collect();
        let is_own = |at: &usize| own.contains(at);
        let ancestors = operation.positions().flat_map(|at| tree.lineage(at)).filter(|at| !is_own(at));
        let (ids, ancestry) = (tree.ids(operation.positions()), self.ancestry(ancestors.collect()));

        // The linker has the last word on these, but here a bad one can still be reported to its sender.
        let known = ids.clone().or(ancestry.ids.clone());
        let session = self.session(operation, &known)?;
        let keyed = ids.key.as_ref().map(|key| format!("{session}/{key}"));
        let agent_id = known.agent_id.or(keyed).unwrap_or_else(|| session.clone());
        let owner = json!({"agent_id": agent_id, "session_id": session, "agent_name": known.name});
        let event = Draft(self.event(operation, owner)?);

        let entry = &tree.entries[position];
        let has_call_id = !operation.fields["call_id"].is_null();
        let kind = match operation.kind {
            Cause::LlmCall => Kind::Call(self.call(operation, event, ancestry).into()),
            _ => Kind::Tool(Tool { event, start: entry.start, ancestry, has_call_id }.into()),
        };
        let outermost = tree.lineage(position).take_while(is_own).last().unwrap_or(position);
        let mut span = self.span(position, ids, kind);
        span.parent = span_id(entry, &tree.entries[outermost].parent_id);
        if entry.trace_id.is_empty() {
            span.trace = hash(&session);
        }
        if operation.kind == Cause::LlmCall {
            span.end = self.early_tool(operation).unwrap_or(entry.end);
        }
        Ok(span)
    }

    /// None for a span that can't be an agent's run or one of its steps.
    fn of_structure(&self, position: usize) -> Option<Span> {
        let (entry, ids) = (&self.tree.entries[position], self.tree.ids([position]));
        let kind = if conventions::is_agent(entry) { Kind::Agent } else { Kind::Other };
        // Most of a Collector's spans are about requests, queries and queues.
        let is_plumbing =
            |key: &String| ["http.", "db.", "rpc.", "messaging."].iter().any(|it| key.starts_with(it));
        let matters = kind == Kind::Agent
            || (ids.session.is_some() && entry.parent_id.is_empty())
            || !(entry.parent_id.is_empty() || entry.attributes.keys().any(is_plumbing));
        (matters && !entry.span_id.is_empty() && !entry.trace_id.is_empty())
            .then(|| self.span(position, ids, kind))
    }

    fn span(&self, position: usize, ids: Ids, kind: Kind) -> Span {
        let entry = &self.tree.entries[position];
        let span = Span {
            group: entry.text(&self.settings.partition_by).map_or(0, |value| hash(&value)),
            trace: hash(&entry.trace_id),
            id: if entry.span_id.is_empty() { hash(&entry.id()) } else { span_id(entry, &entry.span_id) },
            parent: span_id(entry, &entry.parent_id),
            end: entry.end,
            ids,
            kind,
        };
        span.bounded()
    }

    /// `ancestors` has the nearest first.
    fn ancestry(&self, ancestors: Vec<usize>) -> Ancestry {
        let entry = |at: &usize| &self.tree.entries[*at];
        let tool = ancestors.iter().position(|at| self.tools.contains(at));
        // Beyond a tool is the agent that ran the tool.
        let (own_agent, beyond) = ancestors.split_at(tool.unwrap_or(ancestors.len()));
        let outer = Ids { key: None, name: None, ..self.tree.ids(beyond.iter().copied()) };
        let agent = own_agent.iter().map(entry).find(|entry| conventions::is_agent(entry));
        Ancestry {
            ids: self.tree.ids(own_agent.iter().copied()).or(outer),
            agent: agent.map(|agent| span_id(agent, &agent.span_id)),
            tool_start: beyond.first().map(|tool| entry(tool).start),
        }
    }

    fn call(&self, operation: &Operation, event: Draft, ancestry: Ancestry) -> Call {
        let entry = &self.tree.entries[operation.position];
        // One instrumentation may record content where another doesn't.
        let copies = operation.positions().filter(|at| {
            *at == operation.position
                || conventions::read(&self.tree.entries[*at])
                    .is_some_and(|copy| copy.counts == operation.counts)
        });
        let copies = Vec::from_iter(copies.map(|at| &self.tree.entries[at]));
        let mut recorded = copies.iter().map(|copy| &copy.messages);
        let messages = recorded.find(|messages| messages.prompt.whole.is_some()).unwrap_or(&entry.messages);

        let has_results = self.traces_with_results.contains(&*entry.trace_id);
        let results = messages.results.iter().filter(|_| !has_results).filter_map(|(request, result)| {
            let mut fields = json!({
                "type": Cause::ToolCall, "agent_id": "-", "call_id": request.id, "tool": request.tool,
                "arguments": request.arguments, "result": result,
            });
            envelope::unwrap(&mut fields);
            // One that is past a limit is left unlisted. The call's own count covers it.
            codec::event_from_value(&fields, embedding::model()).ok().map(Draft)
        });
        let (input, output) = operation.counts.unwrap_or_default();
        Call {
            event,
            start: entry.start,
            ancestry,
            signature: Signature {
                instrumentation: hash(&entry.scope) ^ u64::from(entry.is_log),
                resource: self.resources[&Arc::as_ptr(&entry.resource)],
                response_id: operation.fields["call_id"].as_str().map(hash),
                input_tokens: input.0,
                output_tokens: output.0,
            },
            prompt: messages.prompt.clone(),
            requests: messages.requests.iter().map(|request| request.hashed()).collect(),
            wants_tools: operation.fields["finish_reason"] == conventions::TOOL_CALLS,
            results: results.collect(),
            reported_as: copies.iter().find_map(|copy| copy.text(&[REPORTED_AS])),
        }
    }

    fn session(&self, operation: &Operation, ids: &Ids) -> Result<String, BadRecord> {
        let trace_id = Some(&self.tree.entries[operation.position].trace_id).filter(|id| !id.is_empty());
        ids.session.as_ref().or(trace_id).or(ids.agent_id.as_ref()).cloned().ok_or_else(|| {
            BadRecord::new("it has no conversation id and no trace id: name an attribute in otlp.session_id")
        })
    }

    /// It is read from a sent event's fields, and so meets the same checks.
    fn event(&self, operation: &Operation, owner: Value) -> Result<Event, BadRecord> {
        let (tree, entry) = (self.tree, &self.tree.entries[operation.position]);
        let label = |key: &String| {
            Some((
                key.clone(),
                tree.lineage(operation.position).find_map(|at| tree.entries[at].text(&[key]))?,
            ))
        };
        // This log is written inside the span of the call that it describes.
        let describes_span = entry.name == "gen_ai.client.inference.operation.details";
        let common = json!({
            "type": operation.kind,
            "event_id": copies::event_id(operation, entry),
            "call_id": if entry.is_log { describes_span.then_some(&entry.parent_id) } else { Some(&entry.span_id) },
            "timestamp": (operation.at > 0).then(|| (operation.at / NANOS_PER_MS) as f64 / 1000.0),
            "trace_id": entry.trace_id,
            "labels": Value::from_iter(self.settings.labels.iter().filter_map(label)),
        });
        let mut fields = operation.fields.clone();
        conventions::fill(&mut fields, &common);
        conventions::fill(&mut fields, &owner);
        codec::event_from_value(&fields, embedding::model())
    }
}

/// For an id in the trace of `entry`.
fn span_id(entry: &Entry, id: &str) -> SpanId {
    if id.is_empty() { 0 } else { hash(&format!("{}.{id}", entry.trace_id)) }
}
