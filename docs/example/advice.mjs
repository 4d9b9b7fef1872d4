// An application in another language. It catches errors, so its own exit status says nothing of a change.
import OpenAI from "openai";

try {
  const stream = await new OpenAI().chat.completions.create({
    model: "gpt-4.1-mini",
    stream: true,
    messages: [
      { role: "system", content: "You give brief advice on the weather." },
      { role: "user", content: "It is raining in Oslo. What should I take?" },
    ],
  });
  for await (const chunk of stream) process.stdout.write(chunk.choices[0]?.delta.content ?? "");
  console.log();
} catch {
  console.log("No advice today.");
}
