// Dumps a trace from onnxruntime-web:  node trace_web.mjs exposed.onnx inputs.json trace.safetensors
// inputs.json has each input's nested list under its name. `traceOf` works in a browser as it is.
import { readFile, writeFile } from "node:fs/promises";
import { createRequire } from "node:module";

// Each of onnxruntime's types, with its name in safetensors and the array that holds it.
const TYPES = {
  float32: ["F32", Float32Array], float64: ["F64", Float64Array], bool: ["BOOL", Uint8Array],
  int8: ["I8", Int8Array], int16: ["I16", Int16Array], int32: ["I32", Int32Array], int64: ["I64", BigInt64Array],
  uint8: ["U8", Uint8Array], uint16: ["U16", Uint16Array], uint32: ["U32", Uint32Array],
  uint64: ["U64", BigUint64Array], float16: ["F16", globalThis.Float16Array],
};

// Every output of one run, as a safetensors file.
export async function traceOf(session, feeds) {
  const tensors = Object.entries(await session.run(feeds)).filter(([, tensor]) => tensor.type in TYPES);
  const header = {};
  let end = 0;
  for (const [name, { type, dims, data }] of tensors) {
    header[name] = { dtype: TYPES[type][0], shape: dims, data_offsets: [end, (end += data.byteLength)] };
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  return new Blob([BigUint64Array.of(BigInt(text.length)), text, ...tensors.map(([, tensor]) => tensor.data)]);
}

function tensorOf(type, nested) {
  const dims = [];
  for (let list = nested; Array.isArray(list); list = list[0]) dims.push(list.length);
  const values = [nested].flat(Infinity).map(type.endsWith("int64") ? BigInt : Number);
  return new ort.Tensor(type, TYPES[type][1].from(values), dims);
}

const ort = createRequire(`${process.cwd()}/`)("onnxruntime-web");
const [model, inputs, trace] = process.argv.slice(2);
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(await readFile(model), { executionProviders: ["wasm"] });
const given = JSON.parse(await readFile(inputs, "utf8"));
const feeds = Object.fromEntries(session.inputMetadata.map(({ name, type }) => [name, tensorOf(type, given[name])]));
await writeFile(trace, (await traceOf(session, feeds)).stream());
