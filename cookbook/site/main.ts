const greeting: string = "Hello";
document.querySelector("h1")!.textContent = greeting;
