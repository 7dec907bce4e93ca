//! `usm info`. The text is made from the JSON, so neither can lack a property.

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};
use usm::{BackendInfo, Device, DeviceInfo};

use crate::Common;
use crate::output::{self, plain, table};

pub(crate) fn run(common: &Common) -> Result<()> {
    let report = match common.chosen()? {
        Some(device) => json!({
            "backends": [{ "name": device.backend(), "state": "ready", "reason": null }],
            "devices": [usable(&device)],
            "unusable_devices": [],
        }),
        None => everything()?,
    };
    match common.json {
        true => output::print_json(&report),
        false => output::print(&text(&report)),
    }
}

fn everything() -> Result<Value> {
    let backends = usm::backends()?;
    let unusable = backends.iter().flat_map(|backend| &backend.unusable);
    Ok(json!({
        "backends": Value::from_iter(backends.iter().map(state)),
        "devices": Value::from_iter(usm::devices()?.iter().map(usable)),
        "unusable_devices": Value::from_iter(unusable.map(|(info, why)| with(info, "reason", why))),
    }))
}

fn state(backend: &BackendInfo) -> Value {
    let (state, reason) = match (&backend.error, &backend.devices[..]) {
        (Some(error), _) => ("unavailable", Some(error.to_string())),
        (None, []) if backend.unusable.is_empty() => {
            ("no devices", Some("the driver lists none".into()))
        }
        (None, []) => ("no devices", Some("none that it lists is usable".into())),
        (None, _) => ("ready", None),
    };
    json!({ "name": backend.name, "state": state, "reason": reason })
}

fn usable(device: &Device) -> Value {
    with(&device.info(), "filter", &device.to_string())
}

fn with(info: &DeviceInfo, key: &str, value: &str) -> Value {
    let mut device = json!(info);
    device[key] = value.into();
    device
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(report: &Value) -> String {
    let backends = items(&report["backends"])
        .map(|backend| ["name", "state", "reason"].map(|key| show(key, &backend[key])));
    let mut text = format!("Backends\n{}", table(backends));
    for device in items(&report["devices"]).chain(items(&report["unusable_devices"])) {
        let word = |key| plain(&show(key, &device[key]));
        let title = match device["filter"] {
            Value::Null => format!("{}, unusable", word("backend")),
            _ => word("filter"),
        };
        let mut rows = properties(device);
        if !device["filter"].is_null() {
            let peers = items(&device["peers"]).map(|peer| format!("{}:{peer}", word("backend")));
            let peers = show("", &peers.collect());
            let peers = if peers.is_empty() { "none" } else { &peers };
            rows.push(["peers".into(), peers.into()]);
        }
        rows.extend(properties(&device["details"]));
        for (index, pool) in items(&device["pools"]).enumerate() {
            rows.push([format!("pool {index}"), show("", &pool["name"])]);
            let indented = |[label, value]: [String; 2]| [format!("  {label}"), value];
            rows.extend(properties(pool).into_iter().map(indented));
        }
        text += &format!("\n{title}: {}\n{}", word("name"), table(rows));
    }
    text
}

/// A label and a value for each property that is known and has no place of its own.
fn properties(object: &Value) -> Vec<[String; 2]> {
    const ELSEWHERE: [&str; 7] = [
        "backend", "details", "filter", "name", "ordinal", "peers", "pools",
    ];
    let fields = object.as_object().into_iter().flatten();
    fields
        .filter(|(key, _)| !ELSEWHERE.contains(&key.as_str()))
        .map(|(key, value)| [label(key), show(key, value)])
        .filter(|[_, value]| !value.is_empty())
        .collect()
}

fn label(key: &str) -> String {
    match key {
        "cache_bytes" => "caches, from L1".into(),
        "free_bytes" => "free memory".into(),
        "isa" | "uuid" => key.to_uppercase(),
        "pci_address" => "PCI address".into(),
        "warp_width" => "warp or wavefront size".into(),
        _ => key.trim_end_matches("_bytes").replace('_', " "),
    }
}

fn show(key: &str, value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Bool(is_so) => if *is_so { "yes" } else { "no" }.into(),
        Value::String(text) => text.clone(),
        Value::Array(values) => {
            let separator = match key {
                "compute_capability" => ".",
                _ if key.ends_with("_dims") => " x ",
                _ => ", ",
            };
            let values: Vec<_> = values.iter().map(|value| show(key, value)).collect();
            values.join(separator)
        }
        _ => match value.as_u64() {
            Some(0) if key == "cache_bytes" => "unknown".into(),
            Some(bytes) if key.ends_with("_bytes") => ByteSize(bytes).to_string(),
            _ => value.to_string(),
        },
    }
}
