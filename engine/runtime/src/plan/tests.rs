//! Plans of full-size models, for machines that are described and not probed.

use super::{Layout, MIB, Machine, Plan};
use crate::{Device, KvFormat, Options, Result};
use serde_json::{Value, json};
use std::sync::LazyLock;
use strata_gpu::Gpu;
use strata_models::{Model, WithMtp};

const GIB: usize = 1024 * MIB;

fn model(preset: &str, mtp: WithMtp<&strata_gguf::Gguf>) -> Model {
    Model::build(&strata_hub::headers(preset).unwrap(), mtp, None).unwrap()
}

static LARGE: LazyLock<Model> = LazyLock::new(|| model("synth:qwen3.6-35b", WithMtp::Own));

fn machine(vram_gib: Option<usize>, ram_gib: usize) -> Machine {
    let gpu = vram_gib.map(|gib| Gpu::assumed(gib * GIB)).ok_or("there is an AMD GPU, and no NVIDIA one".into());
    Machine {
        cpu: "CPU".into(),
        cores: 8,
        available: ram_gib * GIB,
        room: None,
        ram_gb: None,
        gpus: vec![(Device::Cuda, gpu)],
    }
}

fn plan_of(model: &Model, machine: &Machine, options: Value) -> Result<Plan> {
    let options: Options = serde_json::from_value(options).unwrap();
    Ok(Layout::new(model, &options, machine)?.plan)
}

fn plan(machine: &Machine, options: Value) -> Result<Plan> {
    plan_of(&LARGE, machine, options)
}

fn vram_of(plan: &Plan, name: &str) -> usize {
    plan.memory.iter().filter(|part| part.name.starts_with(name)).map(|part| part.vram_bytes).sum()
}

#[test]
fn the_whole_context_fits_fifteen_gib_in_every_format_and_seven_in_k8v4() {
    let cases = KvFormat::ALL[..5].iter().map(|&kv| (15360, kv)).chain([(7168, KvFormat::K8V4)]);
    for (budget, kv) in cases {
        let options = json!({ "vram_budget_mib": budget, "max_context": "256K", "kv": kv });
        let plan = plan(&machine(Some(80), 28), options).unwrap();
        assert!((0.99 * f64::from(budget)..=f64::from(budget)).contains(&plan.vram_mib), "{plan}");
        assert!(plan.vram_expert_slots > 0 && plan.ram_expert_slots == plan.experts, "{plan}");
        assert_eq!(plan.kv_mib, (plan.kv_bytes_per_token / 4) as f64);
    }
}

#[test]
fn drafts_get_a_coarse_head_only_where_it_displaces_nothing() {
    use strata_gguf::WeightType::{Q4_0, Q8_0};
    let lay_out = |model: &Model, machine: Machine, options: Value| {
        let layout = Layout::new(model, &serde_json::from_value(options).unwrap(), &machine).unwrap();
        let heads: Vec<_> = layout.stages[0].slice.program.heads().map(|head| head.matrix.tensor.ty).collect();
        (heads, layout.plan)
    };
    let large = |machine, options| lay_out(&LARGE, machine, options);
    let ((coarse, roomy), (exact, tight)) =
        (large(machine(Some(32), 28), json!({})), large(machine(Some(16), 28), json!({})));
    assert_eq!((&coarse[..], &exact[..]), (&[Q8_0, Q4_0][..], &[Q8_0, Q8_0][..]));
    assert_eq!(vram_of(&roomy, "weights") - vram_of(&tight, "weights"), Q4_0.row_bytes(2048 * 248_320));
    // All experts would still have slots, but a prompt would borrow some, and so they would need RAM too.
    let all_but_the_copy = json!({ "vram_budget_mib": roomy.vram_mib as usize - 100 });
    assert_eq!(large(machine(Some(32), 28), all_but_the_copy).0, exact);
    assert_eq!(large(machine(None, 64), json!({})).0, coarse);
    assert_eq!(large(machine(None, 16), json!({})).0, exact);
    // These fix the slots, so the copy would take the checkpoints' memory or exceed the budget.
    for ram_gb in [7.5, 7.2, 6.0] {
        let options = json!({ "max_context": "32K", "cap": 48, "ram_gb": ram_gb });
        assert_eq!(large(machine(None, 64), options).0, exact, "{ram_gb}");
    }
    let mut two_heads = LARGE.clone();
    let own = two_heads.program.stages[LARGE.passes.draft.unwrap().index()].head.as_mut().unwrap();
    own.matrix.tensor.name = "its own".into();
    assert_eq!(lay_out(&two_heads, machine(Some(8), 28), json!({})).0, coarse);
    let small = lay_out(&model("synth:qwen35moe-small", WithMtp::Own), machine(None, 64), json!({})).0;
    assert_eq!(small[0], small[1]);
}

#[test]
fn a_refusal_names_the_largest_context_and_the_formats_that_fit() {
    let try_with = |context: usize, kv: &str| plan(&machine(Some(8), 28), json!({ "max_context": context, "kv": kv }));
    let error = try_with(262_144, "f16").unwrap_err();
    assert!(error.is_bad_input());
    let text = error.to_string();
    let (largest, formats) = text.split_once("--max-context ").unwrap().1.split_once(';').unwrap();
    let largest = largest.parse().unwrap();
    assert!(try_with(largest, "f16").is_ok() && try_with(largest + 64, "f16").is_err(), "{text}");
    for kv in KvFormat::ALL.map(KvFormat::name) {
        assert_eq!(formats.contains(kv), try_with(262_144, kv).is_ok(), "{kv}: {text}");
    }
    assert!(plan(&machine(Some(2), 28), json!({})).unwrap_err().to_string().contains("any context"));
    assert!(plan(&machine(None, 6), json!({ "max_context": "256K" })).unwrap_err().to_string().contains("of RAM"));
}

#[test]
fn automatic_sizes_on_a_small_card_count_the_draft_block_and_the_graphs() {
    let small = machine(Some(8), 28);
    let with = plan(&small, json!({})).unwrap();
    let without = plan_of(&model("synth:qwen3.6-35b", WithMtp::No), &small, json!({ "no_draft": true })).unwrap();
    assert!(with.vram_mib <= 8192.0 - 512.0 && (32_768..without.max_context).contains(&with.max_context), "{with}");
    assert!(with.prefill == 4096 && with.prefill_span >= 16_384, "{with}");
    assert!(vram_of(&with, "weights") > vram_of(&without, "weights") && vram_of(&with, "graphs") > 0);
    assert_eq!((with.kv_bytes_per_token, without.kv_bytes_per_token), (22_528, 20_480));
    // 2.13 GB without the embedding, and 0.61 of routed experts.
    assert!((2.72e9..2.77e9).contains(&(without.weight_bytes_per_token as f64)));
}

#[test]
fn the_gpu_tier_is_the_same_with_and_without_a_cap() {
    let [auto, capped] = [0, 256].map(|cap| plan(&machine(Some(16), 64), json!({ "cap": cap })).unwrap());
    assert!(auto.vram_expert_slots > 0 && auto.ram_expert_slots == auto.experts);
    assert_eq!(auto, capped);
    let large = plan(&machine(Some(80), 64), json!({})).unwrap();
    assert_eq!((large.vram_expert_slots, large.ram_expert_slots), (large.experts, 0));
}

#[test]
fn an_explicit_size_is_kept_or_refused() {
    let card = machine(Some(16), 28);
    let options = json!({ "expert_cache": "25%", "max_context": "8K", "cap": 3, "prefill": 192, "kv_resident": "1K" });
    let kept = plan(&card, options).unwrap();
    assert_eq!((kept.vram_expert_slots, kept.ram_expert_slots, kept.prefill), (41 * 64, 41 * 3, 192));
    assert_eq!(vram_of(&kept, "KV"), 1024 * kept.kv_bytes_per_token);
    assert!(plan(&card, json!({ "expert_cache": "100%" })).unwrap_err().to_string().contains("at most --expert-cache"));
    assert!(plan(&machine(Some(16), 8), json!({ "cap": 256 })).unwrap_err().to_string().contains("--cap"));
}

#[test]
fn a_million_tokens_of_sparse_attention_keep_only_their_index_in_vram() {
    let (model, card) = (model("synth:qwen3.8-flash-cut", WithMtp::Own), machine(Some(16), 64));
    let with =
        |resident: Value| plan_of(&model, &card, json!({ "max_context": "1M", "kv_resident": resident })).unwrap();
    // Each of three blocks has two KV heads of 256, and an index key of 128 for four tokens.
    let (cell, index) = (3 * 2 * 2 * 256 * 2, 3 * 128 * 2 / 4);
    let (whole, spilled) = (with(Value::Null), with(json!("32K")));
    assert_eq!(vram_of(&whole, "KV"), (cell + index) << 20);
    assert_eq!(vram_of(&spilled, "KV"), (cell << 15) + (index << 20));
    assert_eq!((spilled.kv_mib, whole.kv_mib), ((cell + index) as f64, (cell + index) as f64));
    assert!(spilled.vram_expert_slots > whole.vram_expert_slots && spilled.vram_mib <= 16384.0 - 512.0);
}

#[test]
fn an_ngram_table_in_ram_comes_out_of_the_budget() {
    let model = model("synth:qwen3.8-flash-cut", WithMtp::Own);
    let bytes = model.ngrams.as_ref().unwrap().table.bytes();
    let with = |machine: &Machine, mode: &str| {
        plan_of(&model, machine, json!({ "ple_io": mode, "ram_gb": 8, "max_context": "4K" }))
    };
    let [direct, ram] = ["direct", "ram"].map(|mode| with(&machine(None, 64), mode).unwrap());
    let table = |plan: &Plan| plan.memory.iter().find(|part| part.name == "n-gram table").map(|part| part.ram_bytes);
    assert_eq!((table(&direct), table(&ram)), (None, Some(bytes)));
    assert!(ram.ram_mib * MIB as f64 <= 8e9 && ram.ram_expert_slots < direct.ram_expert_slots, "{ram}");
    let small = Machine { available: bytes - 1, ..machine(None, 0) };
    assert!(with(&small, "ram").unwrap_err().to_string().contains("--ple-io ram does not fit"));
}

#[test]
fn windows_stay_the_same_size_whatever_the_context() {
    let model = model("synth:gemma4-26b", WithMtp::Own);
    // 25 blocks keep 1024 cells of eight heads of 256, and five keep every cell of two heads of 512.
    let (windows, cell) = (25 * 1024 * 8 * 256 * 4, 5 * 2 * 512 * 4);
    for machine in [machine(None, 64), machine(Some(24), 64)] {
        let [short, long] =
            ["8K", "256K"].map(|context| plan_of(&model, &machine, json!({ "max_context": context })).unwrap());
        let kept = |plan: &Plan| {
            let part = plan.memory.iter().find(|part| part.name.starts_with("KV windows")).unwrap();
            part.vram_bytes + part.ram_bytes
        };
        assert!(kept(&short) == kept(&long) && (windows..windows * 5 / 4).contains(&kept(&long)), "{long}");
        assert_eq!(long.kv_mib - short.kv_mib, (cell * 248 / 1024) as f64);
        assert!(short.kv_mib >= ((windows + cell * 8192) / MIB) as f64);
    }
}

#[test]
fn a_dense_model_has_no_expert_cache() {
    let plan = plan_of(&model("synth:qwen3.5-4b", WithMtp::Own), &machine(Some(16), 28), json!({})).unwrap();
    assert_eq!((plan.experts, plan.vram_expert_slots, plan.ram_expert_slots, vram_of(&plan, "expert")), (0, 0, 0, 0));
    assert!(plan.warnings.is_empty(), "{:?}", plan.warnings);
    let capped = plan_of(&model("synth:llama-small", WithMtp::No), &machine(None, 28), json!({ "cap": 3 })).unwrap();
    assert!(capped.warnings[0].starts_with("--cap has no effect"));
}

#[test]
fn ram_follows_its_budget_down_to_one_slot_a_layer() {
    let with = |ram_gb: &str| plan(&Machine { ram_gb: Some(ram_gb.into()), ..machine(None, 64) }, json!({})).unwrap();
    let eight = with("8");
    assert!((7.9e9..=8e9).contains(&(eight.ram_mib * MIB as f64)) && eight.warnings.is_empty(), "{eight}");
    assert!(eight.ram_expert_slots > 1500 && eight.max_context >= 16_384, "{eight}");
    let floor = with("0.5");
    assert!(floor.ram_expert_slots == 41 && floor.warnings[0].contains("one expert slot a layer"));
    for nonsense in ["0", "-4", "lots", "nan"] {
        let plan = with(nonsense);
        assert!(plan.memory == with("").memory && plan.warnings[0].contains(nonsense), "{nonsense}");
    }
}

#[test]
fn a_containers_limit_is_the_budget() {
    let plan = plan(&Machine { room: Some(8 * GIB), ..machine(None, 512) }, json!({})).unwrap();
    assert!(
        (6144.0..8192.0).contains(&plan.ram_mib)
            && plan.notes.iter().any(|note| note.contains(strata_system::MEMORY_LIMIT))
    );
}

#[test]
fn without_an_nvidia_gpu_the_cpu_runs_and_the_plan_says_why() {
    let amd = machine(None, 64);
    let auto = plan(&amd, json!({})).unwrap();
    assert!(auto.device == Device::Cpu && auto.vram_mib == 0.0 && auto.notes[0].contains("AMD"));
    assert!(plan(&amd, json!({ "device": "cuda" })).unwrap_err().is_bad_input());
    assert_eq!(plan(&amd, json!({ "device": "cuda", "vram_budget_mib": 15360 })).unwrap().device, Device::Cuda);
}

/// With cards of these GiB and GB/s.
fn cards(cards: &[(usize, f64)], ram_gib: usize) -> Machine {
    let card = |&(gib, rate): &(usize, f64)| Ok(Gpu { bandwidth: rate * 1e9, ..Gpu::assumed(gib * GIB) });
    Machine { gpus: (0..).map(Device::CudaAt).zip(cards.iter().map(card)).collect(), ..machine(None, ram_gib) }
}

fn layers(plan: &Plan) -> Vec<usize> {
    plan.stages.iter().map(|stage| stage.blocks).collect()
}

#[test]
fn stages_keep_to_their_budgets_and_add_up_to_the_totals_with_no_gpu_present() {
    let options = json!({ "device": "cuda:0,vulkan:1", "stage_vram_mib": "11264,5120", "max_context": "32K" });
    let plan = plan(&machine(None, 16), options).unwrap();
    let [large, small] = &plan.stages[..] else { panic!("{plan}") };
    assert!((11200.0..=11264.0).contains(&large.vram_mib) && (5060.0..=5120.0).contains(&small.vram_mib), "{plan}");
    assert!(large.blocks > 2 * small.blocks && (small.first_block, small.blocks) == (large.blocks, 40 - large.blocks));
    assert_eq!((large.vram_mib + small.vram_mib, large.experts + small.experts), (plan.vram_mib, 41 * 256));
    assert!(plan.memory.iter().all(|part| part.stage_vram_bytes.iter().sum::<usize>() == part.vram_bytes));
    // RAM is short, and goes first to what each card lacks.
    assert!(plan.ram_expert_slots < plan.experts && plan.ram_mib < 0.9 * 16384.0, "{plan}");
    assert!(plan.stages.iter().all(|it| it.vram_expert_slots + it.ram_expert_slots > it.experts), "{plan}");
    assert!(plan.to_string().contains("cuda:0  vulkan:1      VRAM") && plan.warnings.len() == 2, "{plan}");
}

#[test]
fn cuts_follow_memory_and_then_bandwidth() {
    let with = |of: &[_]| layers(&plan(&cards(of, 64), json!({ "device": "cuda:0,cuda:1" })).unwrap());
    assert_eq!(with(&[(24, 900.0), (24, 900.0)]), [20, 20]);
    assert_eq!(with(&[(24, 300.0), (48, 900.0)]), [1, 39]);
    assert!(with(&[(8, 900.0), (8, 300.0)])[0] > with(&[(8, 900.0), (8, 900.0)])[0]);
    let twice = plan(&cards(&[(16, 900.0)], 64), json!({ "device": "cuda,cuda:0" })).unwrap();
    assert!(twice.vram_mib <= 16384.0 - 512.0 && twice.stages.iter().all(|it| it.vram_mib > 7800.0), "{twice}");
}

#[test]
fn auto_takes_a_second_card_only_if_it_helps() {
    let auto = |of: &[_]| plan(&cards(of, 64), json!({})).unwrap();
    assert_eq!(auto(&[(12, 670.0), (16, 450.0)]).device.to_string(), "cuda:1,cuda:0");
    let alone = auto(&[(32, 1800.0), (16, 290.0)]);
    assert!(
        alone.device == Device::Cuda && alone.notes[1].starts_with("cuda:1 (an assumed GPU) is not used"),
        "{alone}"
    );
}

#[test]
fn what_one_card_cannot_hold_is_spread_or_refused_with_what_fits() {
    let long = |mut options: Value, of: &[_]| {
        options["max_context"] = json!("256K");
        plan(&cards(of, 64), options)
    };
    let (one, two) = ([(8, 450.0)], [(8, 450.0); 2]);
    assert!(long(json!({}), &one).unwrap_err().to_string().ends_with("with --device cpu,cuda:0"));
    let helped = long(json!({ "device": "cpu,cuda:0" }), &one).unwrap();
    assert!(helped.vram_mib <= 7680.0 && (2..20).contains(&helped.stages[0].blocks), "{helped}");
    let spread = long(json!({}), &two).unwrap();
    assert_eq!(spread.stages.len(), 2);
    let text = long(json!({ "device": "cuda:1,cuda:0", "layers": "1,39" }), &two).unwrap_err().to_string();
    let advice = format!("--layers {},{}", spread.stages[0].blocks, spread.stages[1].blocks);
    assert!(text.contains("cuda:0 (an assumed GPU, blocks 1 to 39) needs") && text.ends_with(&advice), "{text}");
}

#[test]
fn an_integrated_gpu_and_the_process_together_stay_within_ram() {
    let mut shared = machine(None, 24);
    shared.gpus = vec![(Device::Vulkan, Ok(Gpu { integrated: true, ..Gpu::assumed(32 * GIB) }))];
    for (cache, context) in [("auto", "auto"), ("auto", "32K"), ("10%", "32K")] {
        let plan = plan(&shared, json!({ "device": "vulkan", "expert_cache": cache, "max_context": context })).unwrap();
        let taken: usize = plan.memory.iter().map(|part| part.vram_bytes + part.ram_bytes).sum();
        // The experts do not all fit, so none of it should lie idle.
        assert!(plan.vram_expert_slots > 0 && (21 * GIB..=24 * GIB).contains(&taken), "{plan}");
    }
    // Its KV has room in what the GPU leaves of its budget.
    plan(&shared, json!({ "device": "vulkan", "expert_cache": 0, "max_context": "256K", "kv_resident": 4096 }))
        .unwrap();
}

#[test]
fn a_plan_allocates_no_more_at_once_than_the_driver_allows() {
    let gpu = |largest_allocation| Gpu { largest_allocation, ..Gpu::assumed(16 * GIB) };
    let card = |largest| Machine { gpus: vec![(Device::Vulkan, Ok(gpu(largest)))], ..machine(None, 64) };
    let options = json!({ "device": "vulkan", "max_context": "64K", "expert_cache": 0 });
    let options = serde_json::from_value(options).unwrap();
    for preset in ["synth:qwen3.8-flash-cut", "synth:glm5.3-flash-cut", "synth:deepseek4-flash-cut"] {
        let [free, held] = [usize::MAX, 2 * GIB].map(|largest| {
            let layout = Layout::new(&model(preset, WithMtp::No), &options, &card(largest)).unwrap();
            strata_gpu::footprint(&layout.stages[0].slice.program, &layout.limits, &gpu(largest)).workspace
        });
        assert!(free > 2 * GIB && held < 2 * GIB, "{preset}: {free} and {held}");
        let derived = |largest| plan_of(&model(preset, WithMtp::No), &card(largest), json!({ "device": "vulkan" }));
        assert_eq!(derived(2 * GIB).unwrap().max_context, derived(usize::MAX).unwrap().max_context, "{preset}");
    }
    for (option, value) in [("prefill", 16384), ("parallel", 32)] {
        let options = json!({ "device": "vulkan", "max_context": "16K", option: value, "no_draft": true });
        let text = plan(&card(2 * GIB), options).unwrap_err().to_string();
        assert!(text.contains("in one allocation") && text.contains(option), "{text}");
    }
}
