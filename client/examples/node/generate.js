// Streams an answer from ropeway within a deadline, and resumes it if its router goes away.
// usage: node generate.js [--target HOST:PORT]... [--timeout SECONDS] [--max-tokens N] PROMPT

import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const PROTO = fileURLToPath(new URL("../../../protos/ropeway/protos/inference.proto", import.meta.url));
const PAUSE_MS = 250;
// A proxy that loses its router resets the stream, which gRPC may report as CANCELLED.
const RESUMABLE = [grpc.status.UNAVAILABLE, grpc.status.CANCELLED];

// A seed has 64 bits, so it is kept as a string. A JavaScript number would round it.
const definition = protoLoader.loadSync(PROTO, { longs: String });
const { Inference } = grpc.loadPackageDefinition(definition).ropeway.v1;

/** Yields an answer's text. The routers are tried in turn until `deadline`, a Date, which covers every try. */
async function* generate(routers, asked, deadline) {
  const request = { ...asked, resumeTokenIds: [] };
  for (let turn = 0; ; turn++) {
    const call = routers[turn % routers.length].generate(request, { deadline });
    try {
      for await (const response of call) {
        // With the same seed and fingerprint, and the ids so far, any router goes on from the next token.
        if (response.seed !== undefined) {
          request.sampling = { ...request.sampling, seed: response.seed };
          request.fingerprint = response.fingerprint;
        }
        request.resumeTokenIds.push(...(response.tokenIds ?? []));
        yield response.text ?? "";
        if (response.finish) return;
      }
    } catch (error) {
      if (!RESUMABLE.includes(error.code) || Date.now() + PAUSE_MS >= deadline) throw error;
    } finally {
      call.on("error", () => {}).cancel(); // This frees the request's slot if the reader has stopped early.
    }
    await sleep(PAUSE_MS);
  }
}

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    target: { type: "string", multiple: true, default: ["127.0.0.1:50051"] },
    timeout: { type: "string", default: "60" },
    "max-tokens": { type: "string", default: "100" },
  },
});
const routers = values.target.map((target) => new Inference(target, grpc.credentials.createInsecure()));
const request = {
  chat: { messages: [{ role: "user", content: positionals.join(" ") }] },
  stopping: { maxTokens: Number(values["max-tokens"]) },
};
try {
  for await (const text of generate(routers, request, new Date(Date.now() + 1000 * values.timeout))) {
    process.stdout.write(text);
  }
  console.log();
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  for (const router of routers) router.close();
}
