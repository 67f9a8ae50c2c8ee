//! Exports a span for each request to an OpenTelemetry collector, by the conventions for generative AI.
//!
//! A span is made when its request has ended, from the request's record. A thread sends spans in batches, and
//! drops those that do not fit its queue, so a collector that is down slows nothing.

use std::time::SystemTime;

use axum::http::HeaderMap;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{Span, SpanKind, Status, Tracer, TracerProvider};
use opentelemetry::{Array, Context, KeyValue, StringValue, Value};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use super::request_log::{Details, RequestRecord};
use crate::FinishReason;

const TRACES_PATH: &str = "/v1/traces";
/// The W3C's recommendation lets a server drop a longer `tracestate`.
const MAX_HEADER_BYTES: usize = 512;

pub(super) struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
    model: String,
}

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)?
            .to_str()
            .ok()
            .filter(|value| value.len() <= MAX_HEADER_BYTES)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|name| name.as_str()).collect()
    }
}

/// The caller's span, from `traceparent`. Without a valid one, the request begins a trace.
pub(super) fn parent_of(headers: &HeaderMap) -> Context {
    TraceContextPropagator::new().extract_with_context(&Context::new(), &Headers(headers))
}

/// The convention's name for what a route does, if it runs the model.
fn operation_of(route: &str) -> Option<&'static str> {
    match route {
        "/v1/chat/completions"
        | "/v1/responses"
        | "/v1/messages"
        | "/actorlm.v1.SessionService/Chat" => Some("chat"),
        "/v1/completions"
        | "/actorlm.v1.SessionService/Complete"
        | "/kakeya.v1.RuntimeService/Generate" => Some("text_completion"),
        _ => None,
    }
}

impl Traces {
    /// `endpoint` is the collector's base URL for OTLP over HTTP.
    pub fn new(endpoint: &str, model: &str) -> Result<Self, String> {
        if !endpoint.starts_with("http://") && !endpoint.starts_with("https://") {
            return Err("--otlp-endpoint must be a URL such as http://localhost:4318".into());
        }
        let base = endpoint.trim_end_matches('/').trim_end_matches(TRACES_PATH);
        let exporter = SpanExporter::builder()
            .with_http()
            .with_endpoint(format!("{base}{TRACES_PATH}"))
            .build();
        let exporter = exporter.map_err(|cause| format!("--otlp-endpoint: {cause}"))?;
        let service = std::env::var("OTEL_SERVICE_NAME").unwrap_or_else(|_| "actorlm".into());
        let provider = SdkTracerProvider::builder()
            .with_resource(Resource::builder().with_service_name(service).build())
            .with_batch_exporter(exporter)
            .build();
        Ok(Self {
            tracer: provider.tracer("actorlm"),
            provider,
            model: model.into(),
        })
    }

    pub fn export(&self, record: &RequestRecord, details: &Details, status: u16) {
        let ended = SystemTime::now();
        let started = ended - record.started.elapsed();
        let operation = operation_of(&record.route);
        let name = match operation {
            Some(operation) => format!("{operation} {}", self.model),
            None => format!("{} {}", record.method, record.route),
        };
        let mut attributes = request_attributes(record, details, status);
        if let Some(operation) = operation {
            attributes.extend(self.inference_attributes(operation, details));
        }

        let builder = self
            .tracer
            .span_builder(name)
            .with_kind(SpanKind::Server)
            .with_start_time(started)
            .with_attributes(attributes);
        let mut span = builder.start_with_context(
            &self.tracer,
            record.trace_parent.as_ref().expect("traces are on"),
        );
        for (event, time) in [
            ("first_step", details.first_step),
            ("first_token", details.first_token),
        ] {
            if let Some(time) = time {
                span.add_event_with_timestamp(event, started + time, Vec::new());
            }
        }
        // For a server's span, a client's mistake is no error.
        if status >= 500 || (status == 200 && details.error.is_some_and(|error| error != "hung_up"))
        {
            span.set_status(Status::error(details.error.unwrap_or_default()));
        }
        span.end_with_timestamp(ended);
    }

    fn inference_attributes(&self, operation: &'static str, details: &Details) -> Vec<KeyValue> {
        let mut attributes = vec![
            KeyValue::new("gen_ai.operation.name", operation),
            KeyValue::new("gen_ai.provider.name", "actorlm"),
            KeyValue::new("gen_ai.request.model", self.model.clone()),
            KeyValue::new("gen_ai.response.model", self.model.clone()),
        ];
        if let Some(tokens) = details.tokens {
            let reasons = details.finish_reasons.iter().map(|reason| match reason {
                FinishReason::Length => StringValue::from("length"),
                FinishReason::Cancelled => "cancelled".into(),
                _ => "stop".into(),
            });
            attributes.extend([
                KeyValue::new("gen_ai.usage.input_tokens", tokens.prompt as i64),
                KeyValue::new("gen_ai.usage.cache_read.input_tokens", tokens.cached as i64),
                KeyValue::new("gen_ai.usage.output_tokens", tokens.generated as i64),
                KeyValue::new(
                    "gen_ai.response.finish_reasons",
                    Value::Array(Array::String(reasons.collect())),
                ),
            ]);
        }
        attributes
    }

    /// Sends the spans that are waiting. This blocks for up to 5 seconds.
    pub fn shutdown(&self) {
        let _ = self.provider.shutdown();
    }
}

fn request_attributes(record: &RequestRecord, details: &Details, status: u16) -> Vec<KeyValue> {
    let mut attributes = match record.method {
        "gRPC" => vec![
            KeyValue::new("rpc.system.name", "grpc"),
            KeyValue::new(
                "rpc.method",
                record.route.trim_start_matches('/').to_owned(),
            ),
        ],
        method => vec![
            KeyValue::new("http.request.method", method),
            KeyValue::new("http.route", record.route.clone()),
            KeyValue::new("http.response.status_code", i64::from(status)),
        ],
    };
    attributes.push(KeyValue::new("actorlm.request_id", record.id.clone()));
    attributes.push(KeyValue::new("actorlm.tenant", details.tenant.clone()));
    attributes.extend(
        details
            .session
            .map(|id| KeyValue::new("actorlm.session", u64::from(id) as i64)),
    );
    attributes.extend(
        details
            .error
            .map(|error| KeyValue::new("error.type", error)),
    );
    attributes
}
