// After `npm install`: `node generate.mjs > schemas.jsonl` writes each type's schema and values, and some seeded objects
// made of them. `node generate.mjs check` reads [name, value] pairs as JSON, and prints those that Zod rejects.
import { readFileSync } from "node:fs";
import { z } from "zod";
import { types } from "./types.mjs";

let state = 1;
const below = (count) => (state = (state * 48271) % 2147483647) % count;
const pick = (list) => list[below(list.length)];

function composed(depth) {
  if (depth === 0) return pick(Object.values(types));
  const [shape, values] = [{}, [{}, {}]];
  for (const name of ["id", "größe", "a b"]) {
    const [type, ...examples] = composed(below(depth));
    const isList = below(4) === 0;
    const isOptional = below(2) === 0;
    const field = isList ? z.array(type) : type;
    shape[name] = isOptional ? field.optional() : field;
    for (const value of values) {
      if (!isOptional || below(3)) value[name] = isList ? examples : pick(examples);
    }
  }
  return [z.object(shape), ...values];
}

const cases = Object.entries(types).map(([name, [type, ...values]]) => {
  return [name, z.object({ value: type }), values.map((value) => ({ value }))];
});

if (process.argv[2] === "check") {
  const byName = Object.fromEntries(cases);
  const pairs = JSON.parse(readFileSync(0, "utf8"));
  console.log(JSON.stringify(pairs.filter(([name, value]) => !byName[name].safeParse(value).success)));
} else {
  for (let seed = 0; seed < 8; seed++) {
    const [type, ...values] = composed(2);
    cases.push([`seeded ${seed}`, type, values]);
  }
  for (const [index, [name, type, values]] of cases.entries()) {
    values.forEach((value) => type.parse(value));
    const options = name.startsWith("seeded") && index % 2 ? { target: "draft-7", io: "input", reused: "ref" } : {};
    console.log(JSON.stringify({ name, schema: z.toJSONSchema(type, options), values }));
  }
}
