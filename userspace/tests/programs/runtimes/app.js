function inner(count) {
  let sum = 0;
  for (let i = 0; i < count; i++) sum = (sum * 31 + i) % 1000003;
  return sum;
}

function outer(seconds) {
  const used = () => process.cpuUsage().user / 1e6;
  const end = used() + seconds;
  let sum = 0;
  while (used() < end) sum += inner(1000000);
  return sum;
}

outer(Number(process.env.WORK));
console.log("done", process.argv.slice(2).join(" "));
